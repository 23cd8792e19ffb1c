import numpy as np


def like_kv(seed, shape, dtype="bfloat16"):
    """Bytes of 16-bit floats with a few outliers, which shrink as KV does."""
    random = np.random.default_rng(seed)
    count = (int(np.prod(shape)) + 1) // 2
    values = random.standard_normal(count, np.float32) * random.choice(
        [1, 300], count, p=[0.998, 0.002]
    )
    values = values.astype(np.float32)
    words = values.astype(np.float16) if dtype == "float16" else values.view(np.uint16)[1::2]
    return np.ascontiguousarray(words).view(np.uint8)[: np.prod(shape)].reshape(shape).copy()
