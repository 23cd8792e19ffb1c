"""Reads a model's config.json, and reports its faults by line."""

from pathlib import Path
from typing import Any

from ctxmem.errors import UsageError
from ctxmem.workload.plan.model import keys
from ctxmem.workload.plan.model.fields import Config
from ctxmem.workload.plan.model.files import ModelFiles
from ctxmem.workload.records import Location, Record, read_records

MAX_CONFIG_BYTES = 16 << 20  # a quantized model's config may list all its tensors

_TEXT_MODEL_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
_UNMODELLED_FAMILIES = ("dots3_note", "inkling", "recurrent_gemma", "step5", "zamba")


class ConfigFile:
    """The language model's part of a config.json."""

    def __init__(self, model: str | Path) -> None:
        self._files = ModelFiles(str(model))
        self._record = record = _read_object(self._files.config)
        self._at = _text_model(record)
        self.fields = record.parse(Config, self._at)
        self.dtype = self.fields.dtype or _text(record.value, "dtype", "torch_dtype")
        self.family = self.fields.model_type or _text(record.value, "model_type") or ""
        self.unknown_keys = keys.not_understood(record.part(self._at))
        if refused := keys.refused(record.part(self._at)):
            raise self.unmodelled(refused[0])
        if self.is_of(*_UNMODELLED_FAMILIES):
            raise self.unmodelled("model_type")

    def is_of(self, *families: str) -> bool:
        """Whether the model's type is one of these, or a variant such as `gemma4_text`."""
        return f"{self.family}_".startswith(tuple(f"{family}_" for family in families))

    def declared_kv_dtype(self) -> str | None:
        """The cache's type that a quantized checkpoint asks for, which vLLM then uses."""
        for at in (self._at, []):
            if scheme := self._record.part(at).get("quantization_config"):
                method = _text(scheme, "quant_method") if isinstance(scheme, dict) else None
                if self.fields.kv_lora_rank and method == "compressed-tensors":
                    return None  # vLLM's MLA layers do not read it
                return _kv_dtype(self._record, [*at, "quantization_config"])
        # Older releases of NVIDIA's ModelOpt write a file of their own.
        path = self._files.beside_config("hf_quant_config.json")
        return _kv_dtype(_read_object(path), []) if path else None

    def need(self, name: str) -> int:
        value: int | None = getattr(self.fields, name)
        if value is None:
            raise self.error(name, "missing")
        return value

    def error(self, name: str, cause: str) -> UsageError:
        return self._record.error(cause, [*self._at, name])

    def unmodelled(self, name: str, what: str = "such a cache") -> UsageError:
        return self.error(name, f"{what} is not modelled; give --token-bytes")


def _read_object(path: Path) -> Record:
    records = read_records(path, limit=MAX_CONFIG_BYTES)
    if (record := next(records, None)) is None:
        raise UsageError(f"{path} is empty")
    if second := next(records, None):
        raise second.error("a config.json holds one JSON object, and this is a second")
    return record


def _text_model(record: Record) -> Location:
    at: list[str] = []
    for key in _TEXT_MODEL_KEYS:
        if isinstance(part := record.part(at), dict) and isinstance(part.get(key), dict):
            at.append(key)
    return at


def _text(table: dict[str, Any], *names: str) -> str | None:
    return next((table[name] for name in names if isinstance(table.get(name), str)), None)


def _kv_dtype(record: Record, at: Location) -> str | None:
    outer = record.part(at)
    inner = outer.get("quantization") if isinstance(outer, dict) else None
    tables = [table for table in (inner, outer) if isinstance(table, dict)]
    names = "kv_cache_scheme", "kv_cache_quant_algo"
    scheme = next((table[name] for name in names for table in tables if table.get(name)), None)
    if isinstance(scheme, dict):
        scheme = f"{scheme.get('type')}{scheme.get('num_bits')}"
    if scheme and str(scheme).lower() not in ("float8", "fp8"):
        cause = "its type of KV cache is not modelled; give --kv-dtype or --token-bytes"
        raise record.error(cause, at)
    return "fp8" if scheme else None
