"""Eviction, priority and exemption in the client memory budget."""

import asyncio

from tidelog_node.frontends.resp.memory_budget import MemoryAccount, MemoryBudget
from tidelog_node.limits import MIB


class FakeConnection:
    def __init__(self, budget, usage_mib=0):
        self.budget = budget
        self.wake_count = 0
        self.account = MemoryAccount(self.wake, lambda reason: budget.close_account(self.account))
        budget.open_account(self.account)
        self.set_usage(usage_mib)

    def wake(self):
        self.wake_count += 1

    def set_usage(self, usage_mib):
        self.budget.update_usage(self.account, usage_mib * MIB, usage_mib * MIB)

    def try_acquire(self):
        return self.budget.try_acquire(self.account, self.budget.input_threshold_bytes)


def run_with_budget(function):
    async def call_function():
        function(MemoryBudget(100 * MIB))

    asyncio.run(call_function())


def test_budget_evicts_largest_at_limit():
    def check_budget(budget):
        clients = [FakeConnection(budget, usage_mib) for usage_mib in (10, 50, 30, 20)]
        assert [client.account.is_closed for client in clients] == [False, True, False, False]
        assert budget.get_used_bytes() == 60 * MIB

    run_with_budget(check_budget)


def test_budget_passes_priority_in_order_of_arrival():
    def check_budget(budget):
        first, second, third = (FakeConnection(budget, 25) for _ in range(3))
        assert [client.try_acquire() for client in (first, second, third)] == [True, False, False]
        first.set_usage(20)
        assert (second.wake_count, third.wake_count) == (1, 0)
        assert [client.try_acquire() for client in (first, second, third)] == [False, True, False]
        budget.close_account(second.account)
        assert third.wake_count == 1
        assert third.try_acquire()

    run_with_budget(check_budget)


def test_budget_exempts_one_reply_at_a_time():
    def check_budget(budget):
        def add_reply():
            client = FakeConnection(budget)
            budget.exempt_reply(client.account, 500 * MIB)
            client.set_usage(500)
            return client

        first, second = add_reply(), add_reply()
        assert (first.account.is_closed, second.account.is_closed) == (False, True)
        first.set_usage(0)
        assert not add_reply().account.is_closed

    run_with_budget(check_budget)
