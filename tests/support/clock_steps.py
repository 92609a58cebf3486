"""Jumps and corrections of a `LocalMachine`'s clock."""


def restart_after_jump(machine, jump_ms):
    machine.reopen()
    machine.now_ms += jump_ms
    machine.state.clock_steps.begin_term(machine.now_ms)
    machine.begin_entry()


def correct_clock(machine, offset_ms):
    machine.advance_time(1000)
    machine.state.clock_steps.correct_clock(offset_ms)
    machine.advance_time(0)
