import pytest

from launcher.config.runtime import with_llama_defaults
from launcher.config.serving import with_model
from launcher.contract.errors import ConfigError
from launcher.plan.roles import stated_procs

GGUF = 'hosts = ["a", "b"]\n[serve]\nmodel = "m.gguf"\n'


@pytest.mark.parametrize(
    ("model", "is_gguf"),
    [
        *((name, True) for name in ("m.GGUF", "~/m.gguf", "org/m:Q4_K_M", "hf.co/org/m:Q8_0", "org/m-GGUF")),
        *((name, True) for name in ("only", "blob")),
        *((name, False) for name in ("org/m", "both", "/models/m", "C:/models/m")),
    ],
)
def test_the_model_chooses_the_runtime(loaded, project, model, is_gguf):
    for name in ("only/m.gguf", "both/m.gguf", "both/model.safetensors", "blob"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_bytes(b"GGUF")
    config = loaded(f'hosts = ["a"]\n[serve]\nmodel = "{model}"')
    assert config.serve.on_llama_cpp == is_gguf
    assert stated_procs(config.hosts[0]) == (1 if is_gguf else None)


def test_a_model_on_the_command_line_chooses_again(loaded):
    builtin = with_model(loaded(GGUF), "org/m")
    assert (builtin.serve.on_llama_cpp, stated_procs(builtin.hosts[0])) == (False, None)
    assert with_model(builtin, "org/m:Q8_0").serve.on_llama_cpp
    with pytest.raises(ConfigError, match="quantize does not apply"):
        with_model(loaded('hosts = ["a"]\n[serve]\nmodel = "org/m"\nquantize = "int8"'), "m.gguf")


@pytest.mark.parametrize(
    ("lines", "wanted"), [("", (4, "off")), ('max_batch = 32\nspeculation = "ngram"', (32, "ngram"))]
)
def test_llama_cpps_defaults_yield_to_the_file(loaded, lines, wanted):
    serve = with_llama_defaults(loaded(GGUF + lines).serve)
    assert (serve.max_batch, serve.speculation) == wanted


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ('dtype = "float32"', "dtype does not apply"),
        ('quantize = "int4"', "quantize does not apply"),
        ("max_queue = 256", "max_queue does not apply"),
        ("max_batch = 257", "at most 256"),
        ('name = "a,b"', "comma"),
        ('cors = ["http://a", "http://b"]', "keep one origin"),
        ('runtime = "builtin"', "cannot read a GGUF model"),
        ('[defaults]\nengine = "mlx"', "engine does not apply"),
        ('[defaults]\nprefix = ["nice"]', "prefix does not apply"),
        ("[defaults]\nprocs = 2", "from one process"),
    ],
)
def test_a_setting_that_llama_cpp_cannot_honour_is_refused(refused, lines, problem):
    assert problem in refused(GGUF + lines)[0]


def test_kubernetes_is_refused(refused):
    (problem,) = refused('[kubernetes]\nimage = "i"\n[serve]\nmodel = "org/m:Q4_K_M"')
    assert "GGUF models are not served on Kubernetes" in problem
