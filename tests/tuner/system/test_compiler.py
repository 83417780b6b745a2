import pytest

from tuner.system.compiler import CompileError, compile_files, run_tool

WARNS = "#define A 1\n#define A 2\n"


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (WARNS + "int main(void) { return absent; }", [], "error: .*absent"),
        (WARNS + "int absent(void); int main(void) { return absent(); }", [], "undefined.*absent"),
        ("int main(void) { return 0; }", ["-labsent"], "-labsent"),
        ("int main(void) { return 0; }", ["-fsyntax-only"], "wrote no file"),
    ],
)
def test_a_failure_is_the_one_line_with_its_cause(source, options, reason):
    with pytest.raises(CompileError, match=reason) as caught:
        compile_files(["cc", "errors.c", *options], {"errors.c": source})
    assert "\n" not in str(caught.value)


def test_a_tool_that_hangs_is_ended():
    with pytest.raises(CompileError, match="did not end within"):
        run_tool(["sleep", "600"], seconds=0.01)


def test_a_silent_failure_gives_its_status():
    with pytest.raises(CompileError, match="exit status 1"):
        run_tool(["false"])
