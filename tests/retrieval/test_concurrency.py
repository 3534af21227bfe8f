import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event, Thread

import pytest

from reidzoo import Extractor

pytest.importorskip("faiss")

SEARCH_IN_CHILDREN = """
import multiprocessing, sys, numpy as np
from reidzoo import Gallery

def search(gallery, paths):
    features = np.tile(gallery.extractor(paths), (8, 1))  # enough queries for faiss to use its threads
    matches = gallery.search_features(features, gallery.extractor, top=1)
    assert [best.path for (best,) in matches] == paths * 8

if __name__ == "__main__":
    gallery, paths = Gallery("run", device="cpu", precision="fp32"), sys.argv[1:]
    gallery.add(paths)
    search(gallery, paths)
    for start_method in ("fork", "forkserver", "spawn"):
        child = multiprocessing.get_context(start_method).Process(target=search, args=(gallery, paths), daemon=True)
        child.start()
        child.join(90)
        assert child.exitcode == 0, start_method
"""


def test_concurrent_changes_and_searches_keep_names_aligned_with_features(gallery, extractor, make_features):
    features, names = make_features(3000, extractor.embedding_dim), [str(index) for index in range(3000)]
    gallery.add_features(features[:2900], names[:2900], extractor)

    def update_and_search(index):
        if index % 2:
            gallery.remove(names[index])
        indices = [index, -1 - index % 100]  # an existing row, and one that may be new
        gallery.add_features(features[indices], [names[row] for row in indices], extractor)
        return [match.path for (match,) in gallery.search_features(features[indices], extractor, top=1)]

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(update_and_search, range(200)))
    finally:
        sys.setswitchinterval(switch_interval)
    assert results == [[names[index], names[-1 - index % 100]] for index in range(200)]
    assert sorted(pickle.loads(pickle.dumps(gallery)).names) == sorted(names)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_during_a_change_gives_the_child_a_complete_unlocked_gallery(gallery, extractor, make_features):
    has_started, is_forking = Event(), Event()
    gallery.add_features(make_features(2, extractor.embedding_dim), ["a", "b"], extractor)
    os.register_at_fork(before=is_forking.set)

    def generate_names():  # consumed while `remove` holds the lock
        has_started.set()
        is_forking.wait()
        yield "a"

    Thread(target=gallery.remove, args=[generate_names()]).start()
    has_started.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(gallery.names != ("b",)), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_used_gallery_works_in_child_processes(run, crops, two_threads):
    Extractor(run, device="cpu", precision="fp32")(crops)  # fills the cache, so that most processes skip torch
    Path("search.py").write_text(SEARCH_IN_CHILDREN)
    result = subprocess.run([sys.executable, "search.py", *crops], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
