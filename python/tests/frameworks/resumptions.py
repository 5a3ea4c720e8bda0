"""Saves at each step of a run under one framework, resumes from each, and compares the samples.

Another batch size changes the steps of an epoch as another number of ranks does.
"""

import logging
import os
import sys
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import torch
from torch.utils.data import IterableDataset, WeightedRandomSampler, get_worker_info

import rankstore.torch

warnings.simplefilter("ignore")
warnings.filterwarnings("error", "set_epoch")
logging.disable(logging.WARNING)
SAMPLES, EPOCHS = 14, 2
QUIET = dict.fromkeys(
    ["logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"], False
)
seen = []


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ({"numbers": (number + self.epoch) % SAMPLES} for number in range(SAMPLES))


class SizedStream(Stream):
    """Each of its two workers ends on a short batch, so there are more than its length suggests."""

    def __iter__(self):
        return islice(super().__iter__(), get_worker_info().id, None, 2)

    def __len__(self):
        return SAMPLES


class Unsized:
    def __iter__(self):
        return iter(torch.randperm(SAMPLES).tolist())


def make(data, batch_size):
    dataset, options = list(Stream()), {"shuffle": True}
    if data == "weighted":
        options = {"sampler": WeightedRandomSampler(range(1, SAMPLES + 1), SAMPLES)}
    elif data == "no length":
        options = {"sampler": Unsized()}
    elif data == "stream":
        dataset, options = Stream(), {}
    elif data == "sized stream":
        dataset, options = SizedStream(), {"num_workers": 2}
    store, place = rankstore.open("hash://"), {"rank": 0, "world_size": 1}
    return rankstore.torch.ResumableLoader(dataset, store, "t", batch_size, **place, **options)


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, numbers):
        seen.extend(numbers.tolist())
        return {"loss": super().forward(numbers[:, None].float()).mean()}


def under_accelerate(loader, folder, resume, save):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, loader = accelerator.prepare(Model(), loader)
    if resume:
        accelerator.load_state(resume)
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                model(**batch)
            assert accelerator.sync_gradients or len(seen) % SAMPLES or resume
            if save and accelerator.sync_gradients:
                save(accelerator.save_state(folder / str(len(seen))))


def under_trainer(loader, folder, resume, save, max_steps=-1):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader

    class Watcher(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            save(folder / f"checkpoint-{state.global_step}")

    if not transformers.trainer_utils.has_length(loader):
        max_steps = 4 * EPOCHS
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        max_steps=max_steps,
        gradient_accumulation_steps=2,
        save_strategy="steps" if save else "no",
        save_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(Model(), arguments, callbacks=[Watcher()] * bool(save))
    return trainer.train(resume and str(resume)).global_step


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def predict_step(self, batch):
            return batch["numbers"].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    return Module()


def under_lightning(loader, folder, resume, save, **limits):
    import lightning

    class Saver(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            self.save(trainer, "step")

        def on_train_epoch_end(self, trainer, _):
            self.save(trainer, "epoch")

        def save(self, trainer, kind):
            trainer.save_checkpoint(path := folder / f"{kind}-{len(seen)}")
            save(path)

    trainer = lightning.Trainer(
        max_epochs=EPOCHS, callbacks=[Saver()] * bool(save), **QUIET, **limits
    )
    trainer.fit(lightning_module(), loader, ckpt_path=resume)
    return trainer


def record(run, data, folder, **limits):
    """All samples of a run, and each checkpoint with the number of those before it."""
    checkpoints = []
    seen.clear()
    run(make(data, 2), folder, None, lambda path: checkpoints.append((path, len(seen))), **limits)
    assert len(checkpoints) >= 6, checkpoints
    return list(seen), checkpoints


def check_every_checkpoint(run, folder):
    for data in "shuffled", "weighted", "no length", "stream", "sized stream":
        whole, checkpoints = record(run, data, folder / data)
        assert len(whole) == EPOCHS * SAMPLES, (data, whole)
        assert data == "weighted" or Counter(whole) == dict.fromkeys(range(SAMPLES), EPOCHS)
        for path, done in checkpoints[:-1]:
            for batch_size in [2, 1, 5] if data in ("shuffled", "weighted") else [2]:
                seen.clear()
                run(make(data, batch_size), folder / "resumed", path, None)
                assert seen == whole[done:], (data, path, batch_size, seen, whole[done:])


def more_of_accelerate(folder):
    from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

    whole = [batch["numbers"].tolist() for batch in make("shuffled", 2)]
    skipped = skip_first_batches(Accelerator(cpu=True).prepare(make("shuffled", 2)), 3)
    assert [batch["numbers"].tolist() for batch in skipped] == whole[3:]
    accelerator = Accelerator(cpu=True)
    accelerator.state.device = torch.device("meta")
    assert next(iter(accelerator.prepare(make("stream", 2))))["numbers"].is_meta
    splitting = DataLoaderConfiguration(split_batches=True)
    try:
        Accelerator(cpu=True, dataloader_config=splitting).prepare(make("shuffled", 2))
    except ValueError as error:
        assert "split_batches must be off" in str(error)
    else:
        raise AssertionError("split_batches was ignored")


def more_of_trainer(folder):
    whole, checkpoints = record(under_trainer, "shuffled", folder / "steps", max_steps=12)
    path, done = checkpoints[8]
    for batch_size in 1, 2:
        seen.clear()
        assert under_trainer(make("shuffled", batch_size), folder, path, None, 12) == 12
        assert seen == whole[done : done + 6 * batch_size]


def more_of_lightning(folder):
    seen.clear()
    trainer = under_lightning(make("stream", 2), folder, None, None, max_steps=3)
    trainer.save_checkpoint(folder / "stopped")
    under_lightning(make("stream", 2), folder, folder / "stopped", None)
    # Lightning takes the first part for an epoch.
    assert seen == [*range(SAMPLES)], seen
    whole, checkpoints = record(under_lightning, "stream", folder, limit_train_batches=3)
    assert whole == [*range(12)], whole
    for path, done in checkpoints:
        seen.clear()
        under_lightning(make("stream", 2), folder, path, None, limit_train_batches=3)
        assert seen == whole[done:], (path, seen)
    module, validated = lightning_module(), []
    module.validation_step = lambda batch: validated.extend(batch["numbers"].tolist())
    type(trainer)(max_epochs=2, **QUIET).fit(module, make("shuffled", 2), make("stream", 2))
    assert sorted(validated[4:]) == sorted([*range(SAMPLES)] * 2), validated
    seen.clear()
    module.train_dataloader = lambda: make("stream", 2)
    del module.validation_step
    type(trainer)(max_epochs=2, reload_dataloaders_every_n_epochs=1, **QUIET).fit(module)
    assert seen == [*range(SAMPLES), *range(1, SAMPLES), 0], seen
    for data in "shuffled", "weighted", "stream":
        whole = [batch["numbers"].tolist() for batch in make(data, 4)]
        assert type(trainer)(**QUIET).predict(lightning_module(), make(data, 4)) == whole


def check_two_ranks_whose_streams_differ_in_length(run, folder, **limits):
    class Uneven(IterableDataset):
        def __iter__(self):
            return ({"numbers": number} for number in range(len(self)))

        def __len__(self):
            return 10 if os.environ["RANK"] == "0" else 4

    loader = rankstore.torch.ResumableLoader(Uneven(), rankstore.open("env://"), "t", 2)
    run(loader, folder, None, None, **limits)
    assert seen == [number % len(loader.dataset) for number in range(10)] * EPOCHS, seen


framework, folder = sys.argv[1], Path(sys.argv[2])
if "RANK" in os.environ:
    place = {"strategy": "ddp", "devices": 2} if framework == "lightning" else {}
    check_two_ranks_whose_streams_differ_in_length(globals()[f"under_{framework}"], folder, **place)
else:
    check_every_checkpoint(globals()[f"under_{framework}"], folder)
    globals()[f"more_of_{framework}"](folder)
print("checked")
