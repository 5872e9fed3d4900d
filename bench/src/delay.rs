//! A proxy that gives a loopback connection the round trip of a network.

use anyhow::Result;
use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

/// Returns the port that leads to `server`. Threads, because tokio's timer counts in milliseconds.
pub fn proxy(server: (String, u16), round_trip: Duration) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    thread::spawn(move || {
        listener.incoming().try_for_each(|client| {
            relay(client?, TcpStream::connect((&*server.0, server.1))?, round_trip)
        })
    });
    Ok(port)
}

fn relay(mut client: TcpStream, mut server: TcpStream, round_trip: Duration) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut to_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || io::copy(&mut server, &mut to_client));

    // Each packet has its own time of arrival, so pipelined requests overlap as on a wire.
    let (send, on_the_wire) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Ok(length @ 1..) = client.read(&mut buffer)
            && send.send((Instant::now() + round_trip, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        for (arrival, packet) in on_the_wire {
            thread::sleep(arrival.saturating_duration_since(Instant::now()));
            to_server.write_all(&packet)?;
        }
        to_server.shutdown(Shutdown::Both)
    });
    Ok(())
}
