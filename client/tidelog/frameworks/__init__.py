"""Optional adapters that let job frameworks survive a broken connection: docs/frameworks.md.

Each module imports a library that the client itself does not depend on.
"""
