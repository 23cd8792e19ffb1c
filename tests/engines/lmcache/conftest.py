"""These tests run in LMCache's environment: make test-lmcache."""

from tests.engines.inside import prepare_process

prepare_process()
