"""A sweep's progress bar."""

import time

from domainbed_csvpt.sweep.progress import Progress, ProgressWriter


def test_the_time_left_counts_from_the_checkpoint_of_a_resumed_job(tmp_path, monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    write, folders = ProgressWriter(tmp_path, 100), [str(tmp_path)]
    write(60)  # the job was stopped here, and its checkpoint is at step 20
    progress = Progress(folders)
    for step, time_left in [(20, "?"), (40, "04:00")]:
        now[0] += 40
        write(step)
        progress.show(folders, 0)
        assert capsys.readouterr().err.rstrip().endswith(f"so far, {time_left} left")
    progress.close()
