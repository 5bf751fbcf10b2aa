"""What is known about model families, as data: their tensors, their sizes, and each framework's names for them."""

from .config import RUN_FACTS, dimension, implied_ties, with_facts
from .recognition import Architecture, contradictions, dimensions, recognise
from .translation import complete_config, tie, translate, with_vocabulary

__all__ = [
    "RUN_FACTS",
    "Architecture",
    "complete_config",
    "contradictions",
    "dimension",
    "dimensions",
    "implied_ties",
    "recognise",
    "tie",
    "translate",
    "with_facts",
    "with_vocabulary",
]
