"""Runs Lua scripts so that every replica gets the same result. See docs/scripting.md."""
