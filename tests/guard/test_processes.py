import signal


def test_a_killed_run_leaves_nothing(sandbox):
    sandbox.run(
        """
        import os, signal, tempfile
        tempfile.mkdtemp()
        tempfile.mkstemp(dir="runs")
        os.rename("log.txt", "log.old")
        checkpoint = open("runs/best.pt", "w")
        checkpoint.write("half")
        checkpoint.flush()
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        code=-signal.SIGKILL,
    )
    assert set(sandbox.diverted()) == {"log.txt", "log.old", "runs/best.pt"}


def test_a_second_process_shares_the_view(sandbox):
    sandbox.run("""
        import os, subprocess, sys
        open("runs/best.pt", "w").write("parent")
        assert os.path.exists("log.txt")
        child = "import os; assert open('latest.pt').read() == 'parent'; os.rename('log.txt', 'moved')"
        subprocess.run([sys.executable, "-c", child], check=True)
        assert not os.path.exists("log.txt") and open("moved").read() == "one\\n"
    """)


def test_threads_and_forked_workers_lose_no_write(sandbox):
    sandbox.run("""
        import multiprocessing, os, threading
        def work(name):
            for index in range(25):
                os.makedirs(f"cache/{index}", exist_ok=True)
                open(f"cache/{index}/{name}", "x").close()
                with open("log.txt", "a") as log:
                    log.write("line\\n")
        kinds = [threading.Thread, multiprocessing.get_context("fork").Process] * 2
        workers = [kind(target=work, args=(name,)) for name, kind in enumerate(kinds)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        assert len(open("log.txt").readlines()) == 101
        assert all(len(os.listdir(f"cache/{index}")) == 4 for index in range(25))
    """)
