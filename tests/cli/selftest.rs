//! `selftest`, on every backend that this build and machine have.

use crate::logitguard;

#[track_caller]
fn passes(backend: &str, checks: usize) -> String {
    let run = logitguard(&["selftest", "--quick", "--backend", backend], "");
    assert_eq!(run.status, 0, "{}{}", run.stdout, run.stderr);
    let lines: Vec<_> = run.stdout.lines().collect();
    let device = lines[0].strip_prefix("device: ").unwrap();
    assert!(lines[1..=checks].iter().all(|line| line.starts_with("ok ") && !line.ends_with("(0 rows)")));
    assert_eq!(lines[checks + 1..], [format!("all {checks} quick checks passed on {device}")]);
    device.to_owned()
}

#[test]
fn the_host_backends_pass_with_a_line_for_each_check() {
    for backend in ["cpu", "reference"] {
        assert!(passes(backend, 12).ends_with(backend));
    }
}

#[test]
fn a_missing_device_is_exit_2_with_the_cause_and_never_a_pass() {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_logitguard"));
    command.env("CUDA_VISIBLE_DEVICES", "").env("LOGITGUARD_EMULATOR_DEVICES", "0");
    let output = command.args(["selftest", "--backend", "cuda"]).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(2), &[][..]));
    let cause = if cfg!(feature = "cuda") { "driver" } else { "without its `cuda` feature" };
    assert!(String::from_utf8(output.stderr).unwrap().contains(cause));
}

#[cfg(feature = "cuda")]
#[test]
fn the_device_passes_and_is_named() {
    let Some(device) = crate::common::cuda::Device::open() else { return };
    assert_eq!(passes("cuda", 16), device.stream.device_name().unwrap());
}

/// `scripts/check-cuda mutants` runs this on kernels with that bug. The short check that a new sampler
/// makes does not notice it, so only the wider suite can.
#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs the mutated kernels of `scripts/check-cuda mutants`"]
fn a_device_that_counts_the_prompt_toward_a_run_fails() {
    let stdout = logitguard(&["selftest", "--quick", "--backend", "cuda"], "").exited(1).stdout;
    for text in
        ["ok      known answers", "FAILED  stop rules", "expected (", "actual   (", "checks FAILED on"]
    {
        assert!(stdout.contains(text), "{stdout}");
    }
}
