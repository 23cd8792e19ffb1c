"""The stores under test, each with its servers, behind `ctxmem.workload.speed.Store`."""
