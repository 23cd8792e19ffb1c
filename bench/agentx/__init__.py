"""AgentX's harness, AIPerf, against vLLM alone, with Mooncake and with ctxmem."""
