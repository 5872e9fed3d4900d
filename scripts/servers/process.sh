# One directory for each server holds its data, log, port, process id and command line.
# shellcheck shell=bash

port_is_open() { (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# Below the kernel's range for outgoing connections, so that none takes it during a restart.
free_port() {
    local port
    while :; do
        port=$((20000 + RANDOM % 12000))
        if ! grep -qsx "$port" "$SERVERS_DIR/.ports" && ! port_is_open "$port"; then
            echo "$port" | tee -a "$SERVERS_DIR/.ports"
            return
        fi
    done
}

# Sets the caller's `dir` and `port`.
new_server() {
    dir=$SERVERS_DIR/$1
    mkdir -m 700 "$dir" || die "a server named $1 exists already"
    port=$(free_port)
    echo "$port" >"$dir/port"
}

# save_command FILE WORD...
save_command() {
    { printf 'exec' && printf ' %q' "${@:2}"; } >"$1"
}

# wait_until NAME COMMAND...
wait_until() {
    local name=$1 deadline=$((SECONDS + 120))
    until "${@:2}" >/dev/null 2>&1; do
        if ((SECONDS > deadline)) || ! is_running "$(server_pid "$name")"; then
            fail_with_log "$name" "did not come up"
        fi
        sleep 0.05
    done
}

fail_with_log() {
    tail -n 30 "$SERVERS_DIR/$1/log" >&2
    die "the server $1 $2"
}

is_running() {
    local stat
    # A killed process is a zombie until it is reaped, and its threads can outlast that.
    for stat in "/proc/$1"/task/*/stat; do
        [[ $(cat "$stat" 2>/dev/null) =~ \)\ [^ZX] ]] && return 0
    done
    return 1
}

# Prints the directory of a server, or those of a group's members.
members() {
    local dir
    for dir in "$SERVERS_DIR/$1" "$SERVERS_DIR/$1".*; do
        [[ -f $dir/command ]] && echo "$dir"
    done
    return 0
}

server_restart() {
    local dir
    server_stop "$1"
    while read -r dir; do
        # A session of its own keeps Ctrl-C from reaching the server before the tests.
        (
            cd "$dir" || exit
            setsid bash command </dev/null >>log 2>&1 &
            echo $! >pid
        )
        wait_until "${dir##*/}" is_ready "$dir"
    done < <(members "$1")
}

is_ready() {
    port_is_open "$(<"$1/port")" && { [[ ! -f $1/ready ]] || bash "$1/ready"; }
}

# end_server NAME [SIGNAL]
end_server() {
    local dir pid pids
    while read -r dir; do
        [[ -f $dir/pid ]] || continue
        pid=$(<"$dir/pid")
        pids=("$pid")
        if [[ ${2:-} == KILL ]]; then
            # PostgreSQL's children have sessions of their own. Pausing it keeps their list still.
            kill -STOP "$pid" 2>/dev/null || true
            read -ra pids <<<"$pid $(cat "/proc/$pid"/task/*/children 2>/dev/null | tr '\n' ' ')"
        fi
        kill "-${2:-$(cat "$dir/stop-signal" 2>/dev/null || echo TERM)}" "${pids[@]}" 2>/dev/null ||
            true
        for pid in "${pids[@]}"; do
            while is_running "$pid"; do sleep 0.05; done
        done
        # PostgreSQL and MySQL take a zombie that their lock file names for a running server.
        rm -f "$dir/pid" "$dir/data/postmaster.pid" "$dir/socket.lock"
    done < <(members "$1")
}

server_stop() { end_server "$1"; }
server_kill() { end_server "$1" KILL; }
