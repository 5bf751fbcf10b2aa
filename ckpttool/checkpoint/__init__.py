"""What a checkpoint is made of: weights, optimizers, trainer state and facts."""
