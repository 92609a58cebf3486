"""A name table finds exactly its names, in lower or in upper case."""

from itertools import product

from tidelog_node.protocol.name_table import NameTable


def test_table_matches_dictionary_for_colliding_names():
    # The hash reads only four bytes of a name, so many of these share a bucket.
    names = [bytes(name) for size in range(7) for name in product(b"abAB", repeat=size)]
    stored_names = [name for name in names if name.islower()][::2]
    table = NameTable({name: index for index, name in enumerate(stored_names)})
    expected = {
        spelling: index
        for index, name in enumerate(stored_names)
        for spelling in (name, name.upper())
    }
    assert [table.get(name) for name in names] == [expected.get(name) for name in names]
