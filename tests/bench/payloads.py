"""JSON payloads that compress as application events do, unlike random or constant bytes."""

import random

# valkey-benchmark replaces this with a random number of the same length in every request.
RANDOM_NUMBER = "__rand_int__"
_EVENTS = ("order.created", "order.paid", "order.shipped", "cart.updated", "refund.issued")
_WORDS = (
    *("leave", "parcel", "front", "door", "gift", "wrap", "call", "before", "delivery", "fragile"),
    *("blue", "large", "cotton", "shirt", "steel", "kettle", "desk", "lamp", "cable", "charger"),
)


def _generate_number():
    return f"{random.randrange(10**9):012}"


def _generate_item(generate_number):
    return (
        f'{{"sku":"{generate_number()}","name":"{" ".join(random.choices(_WORDS, k=3))}",'
        f'"quantity":{random.randint(1, 9)},"price":{random.uniform(1, 500):.2f}}}'
    )


def generate_payload(size=100, generate_number=_generate_number):
    """Return an order event of exactly `size` bytes, at least 100. Line items fill a large one."""
    head = (
        f'{{"id":"{generate_number()}","event":"{random.choice(_EVENTS)}",'
        f'"user":"{generate_number()}","total":{random.uniform(1, 500):.2f}'
    )
    remaining_size = size - len(head) - len(',"note":""}')
    items = []
    while remaining_size > 200:
        items.append(_generate_item(generate_number))
        remaining_size -= len(items[-1]) + 1
    if items:
        head += f',"items":[{",".join(items)}]'
    note_size = size - len(head) - len(',"note":""}')
    note = " ".join(random.choices(_WORDS, k=note_size // 4 + 1))[:note_size]
    return f'{head},"note":"{note}"}}'.encode()


def generate_payload_template(size=100):
    """Like `generate_payload`, with placeholders for its numbers."""
    return generate_payload(size, lambda: RANDOM_NUMBER)
