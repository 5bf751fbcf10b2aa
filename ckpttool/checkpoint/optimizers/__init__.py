"""What is known of optimizers, whichever format stores them: kinds, settings, state and schedules."""
