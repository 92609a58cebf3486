"""Differential testing of one command family, whose commands are generated from templates."""

import random
import re

import pytest

from tests.compat.differential import DifferentialHarness, find_first_difference
from tests.support.redis_command_generator import encode_args
from tests.support.resp_client import format_command

_OPTIONAL_PART = re.compile(r"\[([^\[\]]*)\]")
_MUTATION_PROBABILITY = 0.1
_PIPELINE_LENGTH = 20


def expand_template(template, values, generator):
    """`[a b]` is optional, `a|b` is a choice, and a key of `values` is one of its values."""
    while "[" in template:
        template = _OPTIONAL_PART.sub(lambda match: generator.choice([match[1], ""]), template)
    tokens = [generator.choice(token.split("|")) for token in template.split()]
    args = encode_args([generator.choice(values.get(token, [token])) for token in tokens])
    if len(args) > 1 and generator.random() < _MUTATION_PROBABILITY:
        index = generator.randrange(1, len(args))
        args[index : index + 1] = generator.choice([[], [b"x"], [args[index], b"x"]])
    return args


def assert_replies_match(oracle_port, ports, templates, values, seed, command_count, restart=None):
    """Call `restart()` at the midpoint, with no connection open."""
    generator = random.Random(seed)
    with DifferentialHarness(oracle_port, ports) as harness:
        round_count = command_count // _PIPELINE_LENGTH
        for round_index in range(round_count):
            if restart and round_index == round_count // 2:
                for port in ports:
                    harness.disconnect(port)
                restart()
            commands = [
                expand_template(template, values, generator)
                for template in generator.choices(templates, k=_PIPELINE_LENGTH)
            ]
            route = (generator.choice(ports), generator.choice([2, 3]))
            if difference := find_first_difference(harness.run_commands(route, commands)):
                pipeline = "\n".join(format_command(args)[:200] for args in commands)
                pytest.fail(f"{pipeline}\ndiffers at {difference[:2000]}", pytrace=False)
