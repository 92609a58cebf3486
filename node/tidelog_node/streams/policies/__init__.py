"""Policy definitions, and the lookup of the policy that applies to a stream or a group."""
