"""`compare_range` orders a range as the comparison of its copy would."""

from itertools import product

from tidelog_node.storage.byte_ranges import compare_range


def test_compare_range_matches_comparison_of_bytes():
    strings = [b"a" * size + end for size in (0, 7, 8, 17) for end in (b"", b"\0", b"a", b"\xff")]
    for left, right in product(strings, repeat=2):
        result = compare_range(b"x" + left + b"y" * 9, 1, 1 + len(left), right)
        assert (result < 0, result > 0) == (left < right, left > right)
