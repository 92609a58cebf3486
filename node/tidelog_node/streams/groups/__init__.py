"""Consumer groups: their positions, consumers and pending lists."""
