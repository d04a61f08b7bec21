import signal

from tests.support.waiting import wait_until


def project_of(cluster, script, settings="", hosts=None):
    text = cluster.hosts_file(f'[job]\nscript = "train.py"\n{settings}', hosts)
    return cluster.project({"train.py": script, "hosts.toml": text})


def texts(output, tag):
    return [line.removeprefix(f"[{tag}] ") for line in output.splitlines() if line.startswith(f"[{tag}] ")]


def test_odd_output_comes_through_readably_and_can_be_picked_from_afterwards(cluster):
    script = r"""
        import os, time, tqdm
        for _ in tqdm.tqdm(range(1000), mininterval=0, miniters=1):
            pass
        time.sleep(0.5)
        os.write(1, b"[bold red]x[/] :smile: \xff\xfe caf\xc3\xa9 \x1b]0;title\x07\x1b[2J!\nno end")
    """
    project = project_of(cluster, script)
    streamed = cluster.ddpctl("run", cwd=project, check=True).stdout
    lines = texts(streamed, "node2:1")
    assert {r"[bold red]x[/] :smile: \xff\xfe café !", "no end"} < set(lines)
    assert len(lines) < 30 and any("1000/1000" in line for line in lines)

    def logs(*options):
        return cluster.ddpctl("logs", *options, cwd=project)

    assert sorted(logs().stdout.splitlines()) == sorted(streamed.splitlines())
    assert logs("--rank", "1", "--tail", "1").stdout == f"[node2:1] {lines[-1]}\n"
    assert logs("--host", "node2", "-f").stdout == "".join(f"[node2:1] {line}\n" for line in lines)
    assert "there is no rank 3" in logs("--rank", "3").stderr


def test_a_reader_that_stands_still_blocks_no_rank_and_loses_no_line(cluster):
    script = """
        import sys
        for number in range(60_000):
            print(number, "x" * 100)
            if number % 100 == 0:
                sys.stderr.write("\\rbar")
        open("done", "w")
    """
    project = project_of(cluster, script, hosts=["node1", "node2"])
    run = cluster.popen("run", cwd=project)
    wait_until(lambda: all((cluster.home(n) / f"ddpctl/{project.name}/done").exists() for n in (1, 2)), timeout=200)
    output = run.communicate(timeout=100)[0]
    for tag in ("node1:0", "node2:1"):
        assert [line for line in texts(output, tag) if line != "bar"] == [f"{n} {'x' * 100}" for n in range(60_000)]


def test_run_and_logs_go_on_where_they_were_after_the_laptop_has_slept(cluster):
    script = """
        import itertools, os, time
        for number in itertools.takewhile(lambda _: not os.path.exists("enough"), itertools.count()):
            print(number)
            time.sleep(0.02)
        print("end")
    """
    project = project_of(cluster, script, hosts=["node1"])
    run = cluster.popen("run", cwd=project)
    firsts = [run.stdout.readline()]
    follow = cluster.popen("logs", "-f", cwd=project)
    firsts.append(follow.stdout.readline())
    for command in (run, follow):
        command.send_signal(signal.SIGSTOP)
    for process in cluster.processes("node1"):
        if process.command.startswith("sshd") and "[listener]" not in process.command:
            process.kill()
    for command in (run, follow):
        command.send_signal(signal.SIGCONT)
    for command in (run, follow):
        assert any("connected again" in line for line in command.stderr)
    cluster.on("node1", f"touch ddpctl/{project.name}/enough")
    for first, command in zip(firsts, (run, follow), strict=True):
        *numbers, end = texts(first + command.stdout.read(), "node1:0")
        assert (numbers, end, command.wait()) == ([str(n) for n in range(len(numbers))], "end", 0)


def test_earlier_runs_are_listed_and_read_until_they_are_pruned(cluster):
    project = project_of(cluster, "import sys; print(sys.argv[1])", "[logs]\nkeep_runs = 2", ["node1"])
    for word in ("one", "two", "three"):
        cluster.ddpctl("run", "train.py", word, cwd=project, check=True)
    runs = cluster.ddpctl("runs", "--json", cwd=project).json()["runs"]
    assert [(run["run"][:4], run["state"]) for run in runs] == [("0002", "succeeded"), ("0003", "succeeded")]
    assert cluster.ddpctl("logs", "--run", "2", cwd=project).stdout == "[node1:0] two\n"
    assert "has no run 1" in cluster.ddpctl("logs", "--run", "1", cwd=project).stderr


def test_a_secret_reaches_the_rank_but_no_log_and_no_file_of_the_run(cluster):
    script = """
        import json, os, sys
        token = os.environ["TOKEN"]
        print(len(token), token, dict(os.environ))
        with open(os.environ["TORCHELASTIC_ERROR_FILE"], "w") as file:  # as torch's @record does
            json.dump({"message": token}, file)
        raise ValueError(token)
    """
    project = project_of(cluster, script, 'secrets = ["TOKEN"]', ["node1"])
    result = cluster.ddpctl("run", cwd=project, env={"TOKEN": 'hunter2\\"é'})
    assert "] 10 *** {" in result.stdout and "ValueError: ***" in result.stderr and "hunter2" not in result.output
    files = [path for path in cluster.home(1).rglob("*") if path.is_file()]
    assert "error-0.json" in [path.name for path in files]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
