"""The cases of `python -m benchmarks`: each `benchmark_*` method times a workload against its baseline."""

import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import inputs
from .large_store import time_store_operations
from .time_to_accuracy import create_training_command, time_training
from .timing import (
    SINGLE_THREAD_ENVIRONMENT,
    TimedCommand,
    chain_commands,
    create_module_command,
    create_script_command,
    print_relative_time,
    print_row,
    print_speedup,
    run_interleaved,
    start_process,
)

SHORT_COMMAND_REPEAT_COUNT = 9
LARGE_STORE_IMAGE_COUNT = 400_000
SIMULATED_WORKER_COUNT = 160


@dataclass
class BenchmarkSuite:
    data_directory: Path
    work_directory: Path
    repeat_count: int
    baseline_repeat_count: int
    default_run: Path | None
    fast_run: Path | None
    training_methods: list[str]

    @property
    def scratch_store(self):
        return self.work_directory / "scratch.zarr"

    @property
    def output_directory(self):
        return self.work_directory / "out"

    @property
    def zipped_source(self):
        return self.data_directory / "isic2017-small"

    @property
    def small_source(self):
        return inputs.extract_small_images(self.zipped_source, self.work_directory / "small")

    @property
    def tenfold_source(self):
        return inputs.write_shifted_copies(self.small_source, self.work_directory / "tenfold")

    @property
    def waterloo_source(self):
        return inputs.copy_waterloo_images(self.data_directory / "waterloo", self.work_directory / "waterloo")

    @property
    def thumbnail_source(self):
        count = LARGE_STORE_IMAGE_COUNT
        return inputs.write_thumbnails(self.small_source, self.work_directory / f"thumbnails{count}", count)

    def benchmark_build(self):
        self._ensure_store(self.small_source)  # fills numba's cache
        self._compare_with_slow_baseline(
            self._create_build("build, 2750 small", self.small_source),
            self._create_pillow_baseline("NumPy reference", "build", self.small_source),
        )

    def benchmark_full_size(self):
        for image_count in (600, 2750):
            source = self._ensure_full_size_source(image_count)
            self._compare_relative_times(
                self._create_pillow_baseline("decoding", "decode", source),
                self._create_build(f"build, {image_count} full-size", source),
            )

    def benchmark_steps(self):
        source = self._ensure_full_size_source()
        steps = "crop-border,remove-hair,color-constancy"
        script = create_module_command("baselines.preprocessing_script", source / "images", self.output_directory)
        self._compare_with_slow_baseline(
            self._create_build("build, 600 full-size, three steps", source, "--preprocess", steps),
            TimedCommand("OpenCV script", script, self.output_directory, SINGLE_THREAD_ENVIRONMENT),
        )

    def benchmark_waterloo(self):
        """Time a small build, on images that were not used for profiling."""
        self._compare_with_slow_baseline(
            self._create_build("build, Waterloo", self.waterloo_source),
            self._create_pillow_baseline("NumPy reference", "build", self.waterloo_source),
        )

    def benchmark_monai(self):
        for name, source in (("2750 small", self.small_source), ("600 full-size", self._ensure_full_size_source())):
            self._compare_with_slow_baseline(
                self._create_build(f"build, {name}", source), self._create_monai_baseline("MONAI", "fill", source)
            )

    def benchmark_data_loading(self):
        """MONAI runs with 0 and with 2 workers, and the faster setting is the baseline."""
        small = self.small_source
        subset = inputs.link_subset(small, self.work_directory / "subset", 640)
        for monai_mode, modes, source, size in (
            ("transform", ("augmented", "first", "streamed"), small, 128),
            ("transform", ("augmented",), subset, 256),
            ("read", ("dataset",), small, 128),
        ):
            cache = self._get_monai_cache(source, size)
            if not cache.exists():
                self._create_monai_baseline("MONAI", "fill", source, size).run_once()
            name = f"MONAI, {_format_disk_usage(cache)}"
            epochs = [_create_epoch(mode, self._ensure_store(source, size)) for mode in modes]
            baselines = [
                self._create_monai_baseline(f"{name}, {x} workers", monai_mode, source, size, x) for x in (0, 2)
            ]
            run_interleaved(self.repeat_count, *epochs, *baselines)
            for epoch in epochs:
                print_speedup(epoch, min(baselines, key=lambda baseline: statistics.median(baseline.durations)))

    def benchmark_tensor_loading(self):
        store = self._ensure_store(self.small_source)
        epoch = _create_epoch("plain", store)
        command = create_module_command("baselines.data_loading", store)
        baseline = TimedCommand("DataLoader over tensors, 2 workers", command, is_self_timed=True)
        run_interleaved(self.repeat_count, epoch, baseline)
        print_speedup(epoch, baseline)

    def benchmark_embed(self):
        """Both sides start from the image files, so dermprep's time includes its build."""
        for source in (self.waterloo_source, self._ensure_full_size_source(240)):
            command = chain_commands(
                self._create_build("build", source, "--outputs", "rgb").command,
                create_script_command("dermprep", "embed", "--store", self.scratch_store, "--no-lesions"),
            )
            timm_command = create_module_command("baselines.timm_loop", source, self.work_directory / "embeddings.npy")
            self._compare_with_slow_baseline(
                TimedCommand(f"build and embed, {source.name}", command, self.scratch_store),
                TimedCommand("timm", timm_command),
            )

    def benchmark_training_step(self):
        store = self._ensure_store(self.small_source)
        step, torch_loop, preloaded = (
            TimedCommand(
                f"step, {variant}", create_module_command("in_process", "step", store, variant), is_self_timed=True
            )
            for variant in ("dermprep", "torch", "preloaded")
        )
        run_interleaved(self.repeat_count, step, torch_loop, preloaded)
        print_speedup(step, torch_loop)
        print_relative_time(step, preloaded)

    def benchmark_correct(self):
        source = self._ensure_full_size_source(60)
        command = create_script_command("prep", "correct", source / "images", "--out", self.output_directory)
        self._compare_relative_times(
            self._create_pillow_baseline("decoding and encoding", "correct", source),
            TimedCommand("correct, 60 full-size", command, self.output_directory),
        )

    def benchmark_predict(self):
        if not (self.default_run and self.fast_run):
            print_row("predict: skipped without --run and --fast-run", "", "")
            return
        source = self._ensure_full_size_source(240)
        fast_onnx = self._export_run(self.fast_run)
        models = {
            "fast, ONNX": fast_onnx,
            "default": self.default_run,
            "default, ONNX": self._export_run(self.default_run),
        }
        self._compare_relative_times(
            self._create_pillow_baseline("decoding and encoding", "predict", source),
            *(self._create_prediction(f"240 full-size, {name}", models[name], source / "images") for name in models),
        )
        self._compare_relative_times(
            _create_import_baseline("torch"),
            self._create_prediction("one image, fast, ONNX", fast_onnx, source / "images/0030.jpg"),
            repeat_count=SHORT_COMMAND_REPEAT_COUNT,
        )

    def benchmark_features(self):
        source = self._ensure_full_size_source()
        store = self._ensure_store(source)
        table = self.work_directory / "features.csv"
        command = create_script_command("prep", "features", "--store", self.scratch_store, "--out", table)
        features = TimedCommand("features, 600 full-size", command)
        baseline = self._create_pillow_baseline("decoding", "features", source)
        for _ in range(self.repeat_count):
            shutil.rmtree(self.scratch_store, ignore_errors=True)
            shutil.copytree(store, self.scratch_store)
            run_interleaved(1, features, baseline)
        print_relative_time(features, baseline)

    def benchmark_startup(self):
        build = self._create_build("build", self.zipped_source, dataset="isic2017")
        build.run_once()
        self._compare_relative_times(
            _create_import_baseline("zarr"),
            TimedCommand("unchanged build", build.command),
            TimedCommand("status", create_script_command("prep", "status", "--store", self.scratch_store)),
            *(
                TimedCommand(f"{name} --help", create_script_command(*name.split(), "--help"))
                for name in ("prep build", "train", "dermprep classify")
            ),
            repeat_count=SHORT_COMMAND_REPEAT_COUNT,
        )

    def benchmark_channels(self):
        store = self._ensure_store(self._ensure_full_size_source())
        channels, baseline = (
            TimedCommand(
                name,
                create_module_command("in_process", "channels", store, variant),
                environment=SINGLE_THREAD_ENVIRONMENT,
                is_self_timed=True,
            )
            for variant, name in (("dermprep", "compute_channels, one image"), ("reference", "NumPy reference"))
        )
        run_interleaved(self.repeat_count, channels, baseline)
        print_speedup(channels, baseline)

    def benchmark_build_options(self):
        source = self.small_source
        directory = self.work_directory / "first"
        first_build = TimedCommand(
            "first build, which compiles",
            _create_build_command(source, directory / "store.zarr"),
            output_directory=directory,
            environment={"NUMBA_CACHE_DIR": str(directory / "numba")},
        )
        self._compare_relative_times(
            self._create_build("directories, all cores", source),
            self._create_build("zip files", self.zipped_source, dataset="isic2017"),
            self._create_build("1 worker", source, "--workers", 1),
            first_build,
        )
        source = self._ensure_full_size_source(240)
        self._compare_relative_times(
            *(self._create_build(f"240 full-size at {size}", source, "--size", size) for size in (128, 256, 512))
        )

    def benchmark_scaling(self):
        baseline = self._create_build("2750 images", self.small_source)
        tenfold = self._create_build("27,500 images", self.tenfold_source)
        run_interleaved(1, baseline, tenfold)
        print_relative_time(tenfold, baseline, workload_ratio=10)

    def benchmark_large_store(self):
        time_store_operations(self.thumbnail_source, self.work_directory / "large.zarr", self.repeat_count)

    def benchmark_many_workers(self):
        shutil.rmtree(self.scratch_store, ignore_errors=True)
        arguments = (self.thumbnail_source, self.scratch_store, SIMULATED_WORKER_COUNT)
        start_process(create_module_command("many_workers", *arguments)).wait()

    def benchmark_coco(self):
        small = self._create_coco_build("2750 small", self.small_source)
        self._compare_relative_times(self._create_build("PNG masks", self.small_source), small)
        source = self._ensure_full_size_source(240)
        self._compare_relative_times(
            self._create_build("PNG masks", source), self._create_coco_build("240 full-size", source)
        )
        tenfold = self._create_coco_build("27,500 small", self.tenfold_source)
        tenfold.run_once()
        print_relative_time(tenfold, small, workload_ratio=10)

    def benchmark_time_to_accuracy(self):
        for seed in range(self.repeat_count):
            for method in self.training_methods:
                with tempfile.TemporaryDirectory(dir=self.work_directory) as directory:
                    command = create_training_command(method, self.zipped_source, Path(directory), seed)
                    time_training(f"{method}, seed {seed}", command)

    def _compare_with_slow_baseline(self, command, baseline):
        """Print the speedup. After `baseline_repeat_count` runs, the baseline's last duration is reused."""
        for repeat_index in range(self.repeat_count):
            command.run_once()
            if repeat_index < self.baseline_repeat_count:
                baseline.run_once()
            else:
                baseline.durations.append(baseline.durations[-1])
        print_speedup(command, baseline)

    def _compare_relative_times(self, baseline, *commands, repeat_count=None):
        run_interleaved(repeat_count or self.repeat_count, *commands, baseline)
        for command in commands:
            print_relative_time(command, baseline)

    def _ensure_full_size_source(self, image_count=600):
        directory = self.work_directory / f"full{image_count}"
        return inputs.write_full_size_images(self.data_directory, directory, image_count)

    def _ensure_store(self, source, size=128):
        store = self.work_directory / f"{source.name}-{size}.zarr"
        if not store.exists():
            TimedCommand("build", _create_build_command(source, store, "--size", size)).run_once()
        return store

    def _export_run(self, run):
        path = self.work_directory / f"{run.name}.onnx"
        command = create_script_command("dermprep", "export", run, "--out", path, "--overwrite")
        TimedCommand("export", command).run_once()
        return path

    def _create_build(self, name, source, *options, dataset="folder"):
        command = _create_build_command(source, self.scratch_store, *options, dataset=dataset)
        return TimedCommand(name, command, self.scratch_store)

    def _create_coco_build(self, name, source):
        coco_source = inputs.convert_to_coco(source, self.work_directory / f"{source.name}-coco")
        return self._create_build(f"COCO, {name}", coco_source)

    def _create_prediction(self, name, model, path):
        command = create_script_command("dermprep", "predict", model, path, "--out", self.output_directory)
        return TimedCommand(f"predict, {name}", command, self.output_directory)

    def _create_pillow_baseline(self, name, job, source):
        command = create_module_command("baselines.pillow_numpy", job, source, self.output_directory)
        return TimedCommand(name, command, self.output_directory, SINGLE_THREAD_ENVIRONMENT)

    def _create_monai_baseline(self, name, mode, source, size=128, worker_count=0):
        cache = self._get_monai_cache(source, size)
        command = create_module_command("baselines.monai_cache", mode, source, cache, size, worker_count)
        if mode == "fill":
            return TimedCommand(name, command, cache, SINGLE_THREAD_ENVIRONMENT)
        return TimedCommand(name, command, is_self_timed=True)

    def _get_monai_cache(self, source, size):
        return self.work_directory / f"monai-{source.name}-{size}"


CASE_NAMES = [name.removeprefix("benchmark_") for name in vars(BenchmarkSuite) if name.startswith("benchmark_")]


def _create_build_command(source, store, *options, dataset="folder"):
    return create_script_command("prep", "build", "--dataset", dataset, "--source", source, "--store", store, *options)


def _create_epoch(mode, store):
    command = create_module_command("in_process", "epoch", store, mode)
    return TimedCommand(f"epoch, {mode}, {store.stem}, {_format_disk_usage(store)}", command, is_self_timed=True)


def _create_import_baseline(module_name):
    return TimedCommand(f"import {module_name}", [sys.executable, "-c", f"import {module_name}"])


def _format_disk_usage(directory):
    byte_count = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    return f"{byte_count / 1e6:.0f} MB on disk"
