"""`python -m ckpttool.architectures.catalogue.generator [MODEL_TYPE...]` catalogues the installed release."""

import logging
import sys
import warnings

import transformers

from .. import release_of
from ..store import SHIPPED, Store
from .merging import add_release, save
from .observing import classes_by_config, observe


def main(wanted: list[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    release, store = release_of({"transformers_version": transformers.__version__}), Store(SHIPPED)
    assert release
    model_types = {name: store.model_type(name) for name in store.model_types}
    for config_class, classes in classes_by_config().items():
        name = config_class.model_type
        if wanted and name not in wanted:
            continue
        try:
            seen = list(observe(config_class(), classes))
        except Exception as error:  # Some configs have no defaults, and some classes cannot be saved.
            print(f"left out {name}: {type(error).__name__}", file=sys.stderr)
            continue
        if seen:
            model_types[name] = add_release(model_types.get(name) or store.model_type(name), release, seen)
    save(SHIPPED, model_types)


main(sys.argv[1:])
