"""What the ranks do in the tests of checkpoints. It is quick to import."""

import os
import resource
import warnings

import oarlock_runtime


def train_and_save(artifact, batches, folder, wait=True):
    """Saves halfway, and exports at the end."""
    model, half = oarlock_runtime.load(artifact, seed=3), len(batches) // 2
    losses = [float(model(**batch)) for batch in batches[:half]]
    halfway = model.state_dict()
    model.save_state(folder / "run", wait=wait)
    losses += [float(model(**batch)) for batch in batches[half:]]
    model.save_weights(folder / "weights")
    model._saver.finish()
    return losses, halfway, model.state_dict()


def resume(artifact, batches, folder):
    """Also returns the warnings, and how many bytes of tensors this rank has read."""
    model, sizes, preadv = oarlock_runtime.load(artifact), [], os.preadv
    os.preadv = lambda *given: sizes.append(preadv(*given)) or sizes[-1]
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            position = model.load_state(folder)
    finally:
        os.preadv = preadv
    weights = model.state_dict()
    losses = [float(model(**batch)) for batch in batches[position:]]
    return losses, weights, [str(each.message) for each in caught], sum(sizes)


def save_with_a_full_disk(artifact, folder, rank):
    model, errors = oarlock_runtime.load(artifact), []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]) if model.rank == rank else limits)
    for save in (
        lambda: model.save_state(folder, keep=1),
        lambda: model.save_weights(folder / "w"),
    ):
        try:
            save()
        except oarlock_runtime.Error as error:
            errors.append(str(error))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return errors
