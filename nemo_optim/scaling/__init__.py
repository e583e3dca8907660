"""Loss scalers, and how an optimizer talks to one."""
