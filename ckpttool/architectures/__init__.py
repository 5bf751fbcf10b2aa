"""What is known about model families, as data: their tensors, their sizes, and each framework's names for them.

These are the names that adapters may use.
"""

from typing import TYPE_CHECKING

from .. import lazy as _lazy

if TYPE_CHECKING:
    from .catalogue import model_classes as model_classes
    from .completion import complete_config as complete_config
    from .computation import LLAMA3_ROPE as LLAMA3_ROPE
    from .computation import rope_scaling as rope_scaling
    from .computation import unsupported_settings as unsupported_settings
    from .config import dimension as dimension
    from .config import with_facts as with_facts
    from .families import Naming as Naming
    from .families import find_family as find_family
    from .families import get_family as get_family
    from .families import shipped_families as shipped_families
    from .live_names import LiveNames as LiveNames
    from .live_names import as_saved as as_saved
    from .live_names import has_fused_experts as has_fused_experts
    from .live_names import has_separate_experts as has_separate_experts
    from .loading import Fit as Fit
    from .loading import best_fit as best_fit
    from .loading import is_quantized as is_quantized
    from .order import Order as Order
    from .order import decay_groups as decay_groups
    from .order import order_to_write as order_to_write
    from .order import parameter_order as parameter_order
    from .order import parameter_orders as parameter_orders
    from .order import parameters as parameters
    from .order import why_unknown as why_unknown
    from .placement import Placement as Placement
    from .placement import place as place
    from .placement import split_of as split_of
    from .portability import portable_config as portable_config
    from .recognition import dimensions as dimensions
    from .recognition import fits_added_family as fits_added_family
    from .recognition import recognise as recognise
    from .rules import SplitRules as SplitRules
    from .rules import load_rules as load_rules
    from .rules import rules_for as rules_for
    from .rules import shipped_names as shipped_names
    from .rules import shipped_rules as shipped_rules
    from .side_files import LOGS as LOGS
    from .side_files import MODEL_FILES as MODEL_FILES
    from .side_files import drop_files as drop_files
    from .side_files import files_in as files_in
    from .ties import config_ties as config_ties
    from .ties import implied_ties as implied_ties
    from .translation import tie as tie
    from .translation import with_vocabulary as with_vocabulary

_HOMES = {
    "catalogue": ("model_classes",),
    "completion": ("complete_config",),
    "computation": ("LLAMA3_ROPE", "rope_scaling", "unsupported_settings"),
    "config": ("dimension", "with_facts"),
    "families": ("Naming", "find_family", "get_family", "shipped_families"),
    "live_names": ("LiveNames", "as_saved", "has_fused_experts", "has_separate_experts"),
    "loading": ("Fit", "best_fit", "is_quantized"),
    "order": (
        "Order",
        "decay_groups",
        "order_to_write",
        "parameter_order",
        "parameter_orders",
        "parameters",
        "why_unknown",
    ),
    "placement": ("Placement", "place", "split_of"),
    "portability": ("portable_config",),
    "recognition": ("dimensions", "fits_added_family", "recognise"),
    "rules": ("SplitRules", "load_rules", "rules_for", "shipped_names", "shipped_rules"),
    "side_files": ("LOGS", "MODEL_FILES", "drop_files", "files_in"),
    "ties": ("config_ties", "implied_ties"),
    "translation": ("tie", "with_vocabulary"),
}

if not TYPE_CHECKING:
    __all__, __getattr__ = _lazy.exports(__name__, _HOMES)
