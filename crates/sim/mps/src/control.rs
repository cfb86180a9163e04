//! The control daemon. It starts the server for its first client.

use gpuslice_sim::{Board, MPS_SERVER, mps_socket};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{env, fs, thread, time::Duration};

const POLL: Duration = Duration::from_millis(10);
const WATCH_PERIOD: Duration = Duration::from_millis(500);

struct Server {
    process: Child,
    /// The line that each client gets: the server's seat on the board, and its cards.
    greeting: String,
}

struct Control {
    board: Board,
    /// This is None where the daemon serves all users.
    only_user: Option<u32>,
    server: Option<Server>,
}

pub fn start_in_background() -> io::Result<()> {
    if UnixStream::connect(mps_socket()).is_ok() {
        return Err(io::Error::other("An instance of this daemon is already running"));
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args().skip(1).filter(|word| word != "-d")).arg("-f").process_group(0);
    let mut daemon = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    while UnixStream::connect(mps_socket()).is_err() {
        if daemon.try_wait()?.is_some() {
            return Err(io::Error::other("Cannot open the pipe directory"));
        }
        thread::sleep(POLL);
    }
    Ok(())
}

fn start_server() -> io::Result<Server> {
    let mut command = Command::new(env::current_exe()?.with_file_name(MPS_SERVER));
    let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut greeting = String::new();
    let output = process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    BufReader::new(output).read_line(&mut greeting)?;
    Ok(Server { process, greeting })
}

impl Control {
    fn running_server(&mut self) -> Option<&Server> {
        let state = self.server.as_mut()?.process.try_wait();
        if !matches!(state, Ok(None)) {
            self.server = None;
        }
        self.server.as_ref()
    }

    fn connect(&mut self, uid: u32) -> Option<String> {
        if self.only_user.is_some_and(|user| user != uid) {
            return None;
        }
        if self.running_server().is_none() {
            // Without a server the client gets no greeting, and reports that it cannot connect.
            self.server = start_server().ok();
        }
        Some(self.server.as_ref()?.greeting.clone())
    }

    fn terminate_client(&self, server_pid: u32, client_pid: u32) -> Option<()> {
        let server = self.board.client_with_pid(server_pid)?;
        let client = self.board.client_with_pid(client_pid)?;
        let mut was_client = false;
        for place in self.board.places() {
            was_client |= self.board.card(place, |card| card.terminate_client(server, client));
        }
        was_client.then_some(())
    }

    fn answer(&mut self, command: &str) -> Option<String> {
        match command.split_whitespace().collect::<Vec<_>>()[..] {
            ["connect", uid] => self.connect(uid.parse().ok()?),
            ["get_server_list"] => Some(format!("{}\n", self.running_server()?.process.id())),
            // Documented: the answer is a CUDA error code.
            ["terminate_client", server, client] => {
                let outcome = self.terminate_client(server.parse().ok()?, client.parse().ok()?);
                Some(if outcome.is_some() { "0\n" } else { "1\n" }.into())
            }
            _ => Some("Invalid command\n".into()),
        }
    }
}

pub fn run(board: Board, serves_all_users: bool) -> io::Result<()> {
    let socket = mps_socket();
    fs::create_dir_all(socket.parent().ok_or(io::ErrorKind::NotFound)?)?;
    // An earlier daemon may have left its socket. If that cannot be removed, `bind` fails.
    let _ = fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket)?;
    fs::set_permissions(&socket, PermissionsExt::from_mode(0o666))?;
    let own_user = fs::metadata(&socket)?.uid();
    // Unlike NVIDIA's, this daemon ends with its folder, so that no test leaves one behind.
    thread::spawn(|| {
        while mps_socket().exists() {
            thread::sleep(WATCH_PERIOD);
        }
        std::process::exit(0)
    });
    let mut control = Control { board, only_user: (!serves_all_users).then_some(own_user), server: None };
    for mut caller in listener.incoming().flatten() {
        let mut command = String::new();
        if BufReader::new(&caller).read_line(&mut command).is_err() {
            continue;
        }
        if command.trim() == "quit" {
            break;
        }
        let answer = control.answer(&command).unwrap_or_default();
        // The caller may have left.
        let _ = caller.write_all(answer.as_bytes());
    }
    if let Some(mut server) = control.server {
        // `wait` first closes the server's stdin, which makes it end.
        server.process.wait()?;
    }
    fs::remove_file(socket)
}
