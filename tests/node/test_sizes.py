import pytest

from ctxmem.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("4096", 4096),
        ("512 B", 512),
        ("64G", 64 << 30),
        ("64g", 64 << 30),
        ("64Gi", 64 << 30),
        ("64GiB", 64 << 30),
        (" 64\N{NO-BREAK SPACE}gib\n", 64 << 30),
        ("64GB", 64 * 10**9),
        ("1kb", 1000),
        ("1.5 TB", 1_500_000_000_000),
        ("4.35MB", 4_350_000),
        (".5M", 1 << 19),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("1,5G", "ambiguous"),
        ("1,024MiB", "ambiguous"),
        ("1.5", "needs a unit"),
        ("1.000", "needs a unit"),
        *((text, "not a size") for text in ("", "G", "-1G", "1e9", "1 5G", "64 gigs", "50%")),
    ],
)
def test_anything_else_is_refused(text, why):
    with pytest.raises(ValueError, match=why):
        parse_size(text)


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0B"), (1000, "1000B"), (1536, "1.5KiB"), (100 << 20, "100MiB"), (2**30 - 1, "1GiB")],
)
def test_sizes_are_shown_in_binary_units(size, text):
    assert format_size(size) == text
