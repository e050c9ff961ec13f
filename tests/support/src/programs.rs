//! The official clients, installed into the cache on first use.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use shardgate_launcher::{find_program, from_conda_forge, install_once};

use crate::{Process, command, scratch_dir};

const NODE_PACKAGES: [&str; 3] = ["mongosh@2.12.0", "mongodb@7.10.1", "mongoose@9.14.2"];
const PYMONGO: &str = "4.20.0";

/// Runs `program` to its end and gives all that it printed. Panics if it fails.
pub async fn output_of(program: Command) -> String {
    let (succeeded, output) = outcome_of(program).await;
    assert!(succeeded, "the program failed:\n{output}");
    output
}

/// Whether `program` succeeded, and all that it printed.
pub async fn outcome_of(program: Command) -> (bool, String) {
    let process = Process::start("program", program);
    process.show_log_on_failure();
    (process.exited().await.success(), process.log())
}

/// `mongodump`, `mongoimport` or another of the database tools, aimed at `uri`.
pub fn database_tool(name: &str, uri: &str) -> Command {
    let mut tool = command(find_program("mongo-tools", "100", name).expect("the database tools"));
    tool.args(["--uri", uri]);
    tool
}

/// `mongosh URI --eval SCRIPT`, in a home directory of its own, with telemetry and the update check off.
pub fn mongosh(uri: &str, script: &str) -> Command {
    let home = scratch_dir("home");
    let settings = home.join(".mongodb/mongosh");
    fs::create_dir_all(&settings).expect("a scratch directory");
    fs::write(settings.join("config"), r#"{"enableTelemetry":false,"updateURL":""}"#)
        .expect("a scratch file");
    let mut shell = command(&NODE.program);
    shell.env("HOME", home).env("MONGOSH_FORCE_DISABLE_TELEMETRY_FOR_TESTING", "1");
    shell.arg(NODE.libraries.join("mongosh/bin/mongosh.js")).args([uri, "--quiet", "--eval", script]);
    shell
}

/// Runs the body of an async function, which can `require` "mongodb" and "mongoose" and finds
/// `uri` in `process.env.URI`.
pub fn node(uri: &str, script: &str) -> Command {
    let mut node = command(&NODE.program);
    node.env("NODE_PATH", &NODE.libraries).env("URI", uri);
    node.args(["--eval", &format!("(async () => {{ {script} }})()")]);
    node
}

/// Runs a script that can import `pymongo` and finds `uri` in `os.environ["URI"]`.
pub fn python(uri: &str, script: &str) -> Command {
    let mut python = command(&PYTHON.program);
    python.env("PYTHONPATH", &PYTHON.libraries).env("URI", uri).args(["-c", script]);
    python
}

struct Interpreter {
    program: PathBuf,
    libraries: PathBuf,
}

static NODE: LazyLock<Interpreter> = LazyLock::new(|| install_node().expect("Node.js and its packages"));
static PYTHON: LazyLock<Interpreter> = LazyLock::new(|| install_python().expect("Python and PyMongo"));

fn install_node() -> Result<Interpreter> {
    let recent =
        "const [a, b] = process.versions.node.split('.'); process.exit(a > 20 || a == 20 && b >= 19 ? 0 : 1)";
    let program = usable("node", &["--eval", recent]).filter(|node| node.with_file_name("npm").exists());
    let program = program.map_or_else(|| from_conda_forge("nodejs", "22", "node"), Ok)?;
    let dir = install_once(&NODE_PACKAGES.join("+"), |dir| {
        let mut npm = Command::new(program.with_file_name("npm"));
        npm.env("PATH", path_with(program.parent().unwrap_or(dir))?);
        npm.args([
            "install",
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
            "--no-update-notifier",
            "--prefix",
        ]);
        succeed(npm.arg(dir).args(NODE_PACKAGES))
    })?;
    Ok(Interpreter { program, libraries: dir.join("node_modules") })
}

fn install_python() -> Result<Interpreter> {
    let program = usable("python3", &["-c", "import pip, sys; sys.exit(sys.version_info < (3, 10))"]);
    let program = program.map_or_else(|| from_conda_forge("python", "3.12", "python3"), Ok)?;
    let libraries = install_once(&format!("pymongo-{PYMONGO}"), |dir| {
        let mut pip = Command::new(&program);
        pip.args(["-m", "pip", "install", "--disable-pip-version-check", "--target"]);
        succeed(pip.arg(dir).arg(format!("pymongo=={PYMONGO}")))
    })?;
    Ok(Interpreter { program, libraries })
}

/// The program on PATH, if it passes the check that `args` make.
fn usable(name: &str, args: &[&str]) -> Option<PathBuf> {
    which::which(name).ok().filter(|program| succeed(Command::new(program).args(args)).is_ok())
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn path_with(first: &Path) -> Result<OsString> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    Ok(std::env::join_paths([first.into()].into_iter().chain(std::env::split_paths(&path)))?)
}
