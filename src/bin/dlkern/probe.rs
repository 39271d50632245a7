//! Runs code that may abort or hang, such as a library's initialisers or a driver, in a child
//! process with a deadline.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use wait_timeout::ChildExt;

const VARIABLE: &str = "DLKERN_PROBE_TIMEOUT";

/// A driver that has to wake several GPUs takes seconds.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(15);

/// How many times longer work on a GPU may take: its driver may first compile the kernels.
pub const COMPILING: u32 = 20;

/// How long a killed child, or the end of a finished one's output, is waited for. A process
/// that is stuck in a driver never ends, and a daemon that the child started keeps its pipes open.
const GRACE: Duration = Duration::from_secs(1);

/// Sets the answer apart from whatever the library prints.
const MARK: &str = "\n\u{1}dlkern-answer ";

/// How much of the end of each of the child's streams is kept.
const KEPT_BYTES: usize = 1 << 20;

/// The child gave no answer. The message continues a sentence whose subject is the child.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("crashed ({status}){}", if said.is_empty() { said.clone() } else { format!(" after printing {said:?}") })]
    Crashed { status: ExitStatus, said: String },
    #[error("hung, and was stopped after {0:?}; {VARIABLE} sets the limit in seconds")]
    Hung(Duration),
    #[error("could not be started: {0}")]
    NotStarted(#[from] io::Error),
}

fn deadline() -> io::Result<Duration> {
    let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) else {
        return Ok(DEFAULT_DEADLINE);
    };
    let seconds = text.to_str().and_then(|text| text.parse::<f64>().ok());
    let seconds = seconds.filter(|&seconds| seconds > 0.0 && seconds <= 86_400.0);
    let invalid = || io::Error::other(format!("{VARIABLE} is {text:?}, not seconds up to a day"));
    seconds.map(Duration::from_secs_f64).ok_or_else(invalid)
}

/// Runs this program with `arguments`, which must lead it to [`answer`], and returns that answer.
///
/// `patience` multiplies the deadline, and must be the same on both sides.
pub fn in_child<T: DeserializeOwned>(
    patience: u32,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> Result<T, Failure> {
    let deadline = deadline()? * patience;
    let mut child = Command::new(std::env::current_exe()?)
        .args(arguments)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let stdout = drain(child.stdout.take().expect("it is piped"));
    let stderr = drain(child.stderr.take().expect("it is piped"));
    let Some(status) = child.wait_timeout(deadline)? else {
        child.kill()?;
        child.wait_timeout(GRACE)?;
        return Err(Failure::Hung(deadline));
    };
    let answer = stdout()
        .rsplit_once(MARK)
        .and_then(|(_, rest)| serde_json::from_str(rest.lines().next()?).ok());
    answer.filter(|_| status.success()).ok_or_else(|| {
        let said = stderr()
            .lines()
            .last()
            .unwrap_or_default()
            .chars()
            .take(200)
            .collect();
        Failure::Crashed { status, said }
    })
}

/// The child's side: does the work and sends its result to the parent.
pub fn answer<T: Serialize>(patience: u32, work: impl FnOnce() -> T) -> io::Result<()> {
    // If the parent is killed, nobody else would end a child that hangs.
    let limit = deadline()? * patience + 5 * GRACE;
    thread::Builder::new().spawn(move || {
        thread::sleep(limit);
        std::process::abort()
    })?;
    let line = format!("{MARK}{}\n", serde_json::to_string(&work())?);
    io::Write::write_all(&mut io::stdout(), line.as_bytes())
}

/// Reads a pipe in the background, so that the child never waits on it. The closure gives the
/// end of what was read.
fn drain(mut pipe: impl Read + Send + 'static) -> impl FnOnce() -> String {
    let kept = Arc::new(Mutex::new(Vec::new()));
    let (running, finished) = mpsc::channel::<()>();
    let shared = kept.clone();
    thread::spawn(move || {
        let _running = running;
        let mut chunk = [0; 8192];
        while let Ok(len @ 1..) = pipe.read(&mut chunk) {
            let mut kept = shared.lock().expect("no holder panics");
            if kept.len() > 2 * KEPT_BYTES {
                kept.drain(..KEPT_BYTES);
            }
            kept.extend(&chunk[..len]);
        }
    });
    move || {
        let _ = finished.recv_timeout(GRACE);
        String::from_utf8_lossy(&kept.lock().expect("no holder panics")).into_owned()
    }
}
