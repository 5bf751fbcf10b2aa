"""import-linter orders the packages. This orders the modules inside them, with imports in functions counted."""

from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent


def test_no_module_imports_itself_through_others(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    graph = grimp.build_graph("ckpttool", "formats", exclude_type_checking_imports=True, cache_dir=None)

    def is_deferred(package, module):
        """A format's `__init__` imports its reader and writer when they are called, to keep start-up light."""
        if not (package.startswith("formats.") and module.startswith(f"{package}.")):
            return False
        lines = ROOT.joinpath(*package.split("."), "__init__.py").read_text().splitlines()
        imports = graph.get_import_details(importer=package, imported=module)
        return all(lines[each["line_number"] - 1].startswith(" ") for each in imports)

    imports = {
        module: [other for other in graph.find_modules_directly_imported_by(module) if not is_deferred(module, other)]
        for module in graph.modules
    }
    TopologicalSorter(imports).prepare()
