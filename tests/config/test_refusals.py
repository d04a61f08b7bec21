import pytest

HOSTS = 'hosts = ["a", "b"]\n'
KUBE = '[kubernetes]\nimage = "i"\n'


def test_every_problem_is_reported_at_once_with_its_line(refused):
    assert refused("""
        hosts = [
          "a",
          "-oProxyCommand=x",
        ]
        [job]
        args = ['''
        [sync]
        ''']
        scrpit = "train.py"
        [job.env]
        RANK = 0
        """) == [
        'hosts.toml line 3: host "-oProxyCommand=x" starts with a dash, which ssh would take as an option'
        " | correct the name",
        "hosts.toml line 9: unknown key 'scrpit' in [job] | did you mean script?",
        "hosts.toml line 11: env.RANK in [job] is refused, because ddpctl sets RANK for each rank"
        " | remove it: ranks follow the order of the hosts",
    ]


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ('hosts = ["a", "A"]', 1, "listed twice"),
        ('hosts = ["gpu[1-3]", "gpu2"]', 1, "listed twice"),
        ("[hosts.a]\n[hosts.a]", 2, "given twice"),
        ("[hosts.a]\n[hosts.A]", 1, "two tables"),
        ('hosts = ["n[1-99999999999999999999]"]', 1, "limit of 1024"),
        ('hosts = ["a[1-600]", "b[1-600]"]', 1, "limit of 1024"),
        ('hosts = ["gpu[4-1]"]', 1, "[1-4]"),
        ('hosts = ["gpu[1-4"]', 1, "unmatched"),
        ('hosts = ["a -p 22"]', 1, "is not a host"),
        ('hosts = ["a:99999"]', 1, "port"),
        ("hosts = []", 1, "no hosts"),
        ("[[hosts]]\nssh = 'a'", 1, "[hosts.NAME]"),
        ("[hosts.mini1.local]", 1, "between quotes"),
        ("[hosts.ml@a]", 1, "needs quotes"),
        ("[hosts.a]\naddress = 'mini1'", 2, "IP address"),
        ("[hosts.a]\nnproc_per_node = 2", 2, "did you mean procs?"),
        ("[hosts.a]\nprocs = 3\ndevices = [0, 1]", 3, "lists only 2"),
        ("[hosts.a]\nrdma = ['']\n[hosts.b]\nrdma = ['x', '']", 2, "for 2 ranks"),
        ("[hosts.a]\nrdma = ['', 'x']\n[hosts.b]", 3, "0 devices for 2 ranks"),
        (HOSTS + "[job]\non_hang = 'restart'", 3, "max_restarts is 0"),
        (KUBE + "[job]\nscript = '~/t.py'", 4, "cannot start with ~"),
        ('[job]\nhosts = ["a"]', 2, "top of the file"),
        (HOSTS + 'script = "t.py"', 2, "belongs in [job]"),
        (HOSTS + "[jobs]", 2, "did you mean job?"),
        (HOSTS + "[defaults]\nprocs = 0", 3, "no rank would run"),
        (HOSTS + "[defaults]\nprocs = true", 3, "whole number"),
        (HOSTS + "[defaults]\nlayers = 2", 3, "only with [serve]"),
        (HOSTS + "[defaults]\nnetwork = '10.0.0.0/33'", 3, "subnet"),
        (HOSTS + '[defaults]\npython = "C:\\Users\\ml\\python.exe"', 3, "single quotes"),
        (HOSTS + '[defaults]\nworkdir = "C:\\temp\\new"', 3, "single quotes"),
        (HOSTS + '[job]\nenv = { DATA = "D:\\train" }', 3, "single quotes"),
        (HOSTS + "[job]\nscript = \u201ctrain.py\u201d", 3, "typographic quotes"),
        (HOSTS + '[job]\nscript = "train.py\u201d', 3, "typographic quotes"),
        (HOSTS + '[job]\nargs = ["\u2014epochs", 3]', 3, '"--epochs"'),
        (HOSTS + '[job]\nscript\u00a0= "t.py"', 3, "no-break space"),
        (HOSTS + "[job]\nscript = train.py", 3, 'between " quotes'),
        (HOSTS + "[job]\nscript = 'train.py --epochs 3'", 3, 'args = ["--epochs", "3"]'),
        (HOSTS + "[job]\nscript = '../t.py'", 3, "not a file in the project"),
        (HOSTS + "[job]\ncommand = 'uv run s.py'", 3, '["uv", "run", "s.py"]'),
        (HOSTS + "[job]\nscript = 't.py'\nmodule = 'm'", 4, "both set"),
        (HOSTS + '[job]\nargs = ["a\\u0000"]', 3, "NUL"),
        (HOSTS + "[job]\nname = '../x'", 3, "letters, digits"),
        (HOSTS + "[job]\nmaster_port = 29.500", 3, "whole number"),
        (HOSTS + "[job]\nstop_grace = '10 parsecs'", 3, "a time such as"),
        (HOSTS + "[job]\nstop_grace = nan", 3, "a time such as"),
        (HOSTS + "[job]\nenv = { master_port = 1 }", 3, "set `master_port`"),
        (HOSTS + "[job]\nsecrets = ['T']\nenv = { T = 1 }", 4, "both in env and in secrets"),
        (HOSTS + "[job]\nmaster_port = 8100\n[api]", 3, "both use port 8100"),
        (HOSTS + "[sync]\nmax_size = '1,5GB'", 3, "a size such as"),
        (HOSTS + "[job]\nscript = 't.py'\n[serve]\nmodel = 'm'", 3, "[serve] runs its own"),
        (HOSTS + "[serve]", 2, "needs model"),
        (HOSTS + "[serve]\nmodle = 'm'", 3, "did you mean model?"),
        (HOSTS + "[torchrun]\nrendezvous = 'static'\nmin_hosts = 1", 4, "fixed size"),
        (HOSTS + "[torchrun]\nmin_hosts = 3", 3, "only 2"),
        (HOSTS + "[torchrun]\nrendezvous = 'etcdv2'", 3, '"etcd-v2"?'),
        (HOSTS + KUBE, 2, "both hosts and [kubernetes]"),
        (KUBE + "[job]\nrequirements = 'r.txt'", 4, "requirements does not apply on Kubernetes"),
        (KUBE + "[defaults]\ndevices = [0]", 4, "devices does not apply on Kubernetes"),
        (KUBE + "[logs]\nkeep_runs = 3", 3, "[logs] does not apply on Kubernetes"),
        (KUBE + "[torchrun]\nmin_hosts = 1", 4, "min_hosts does not apply on Kubernetes"),
        (KUBE + "shm = 64", 3, "a size such as"),
        (KUBE + "volumes = [{ emptyDir = {} }]", 3, "mountPath"),
        (KUBE + "pod = { restartPolicy = 'OnFailure' }", 3, "max_restarts"),
    ],
)
def test_a_problem_gets_one_message_with_its_line_and_cause(refused, text, line, said):
    (message,) = refused(text)
    assert message.startswith(f"hosts.toml line {line}: ") and said in message


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (HOSTS.encode() + "# caf\u00e9".encode("cp1252"), "line 2: byte 0xE9 is not valid UTF-8"),
        (HOSTS.encode() + "[job]".encode("utf-16-le"), "line 2: there is a NUL byte"),
        (b"{\\rtf1\\ansi hosts", "Make Plain Text"),
        (b"#" * 2**21, "over 1 MB"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
    ],
    ids=["cp1252", "appended UTF-16", "RTF", "huge", "deep"],
)
def test_a_file_that_is_not_plain_text_is_named_as_such(refused, content, said):
    assert said in refused(content)[0]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"nodes": 2}, "--nodes applies only"),
        ({"procs": 0}, "no rank"),
        ({"procs": -1}, "--procs must be"),
        ({"hosts": ("a,a",)}, "-H: "),
        ({"hosts": (",",)}, "names no host"),
    ],
)
def test_a_bad_option_is_not_blamed_on_the_file(refused, flags, said):
    (message,) = refused(HOSTS, **flags)
    assert said in message and "hosts.toml" not in message


def test_a_secret_written_in_place_of_its_name_is_not_repeated(refused):
    assert "hunter2" not in refused(HOSTS + "[job]\nsecrets = ['HF_TOKEN=hunter2']")[0]


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ('collectives = "bridge"\n[torchrun]', "the bridge does not work with [torchrun]"),
        ('bridge_port = 29400\n[serve]\nmodel = "m"', "the bridge does not work with [serve]"),
        ('bridge_port = 29400\ncollectives = "native"', 'collectives is "native"'),
        ('collectives = "bridge"\ncommand = ["torchrun", "train.py"]', "a command that starts the ranks itself"),
        ("bridge_port = 29400\nmaster_port = 29400", "also the master's or the API's"),
        ("bridge_port = 8100\n[api]", "also the master's or the API's"),
    ],
)
def test_a_setting_of_the_bridge_that_cannot_apply_is_refused(refused, job, said):
    (message,) = refused(f"{HOSTS}[job]\n{job}")
    assert said in message
