"""Entries whose only field, `n`, is a sequence number, for checking order and completeness."""


def generate_entries(count):
    return ({"n": n} for n in range(count))


def get_numbers(entries):
    return [int(entry["n"]) for entry in entries]
