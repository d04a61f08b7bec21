"""A model with `quantize` or `adapter` applied on the controller. NumPy is imported only for one that needs it."""

from dataclasses import replace

from launcher.contract.checkpoint import read_checkpoint
from launcher.contract.events import Listener, Progress
from launcher.models.source import ModelSource
from launcher.serve.weights.recipe import Recipe, converted


def as_converted(source: ModelSource, recipe: Recipe) -> ModelSource:
    """Says where the converted model will be, and what it will hold."""
    if not recipe.changes(source.checkpoint):
        return source
    from launcher.serve.weights.convert import converted_folder

    folder = converted_folder(str(source.folder), source.checkpoint, recipe)
    return ModelSource(source.name, folder, folder.name, converted(source.checkpoint, recipe), downloaded=False)


def convert_source(source: ModelSource, recipe: Recipe, listener: Listener) -> ModelSource:
    if not recipe.changes(source.checkpoint):
        return source
    from launcher.serve.weights.convert import convert

    def report(done: int, total: int) -> None:
        listener(Progress(f"converting {source.name}", done, total))

    folder = convert(str(source.folder), source.checkpoint, recipe, range(source.checkpoint.layers), report)
    return replace(source, folder=folder, version=folder.name, checkpoint=read_checkpoint(str(folder)))
