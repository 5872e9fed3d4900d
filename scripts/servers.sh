# Throwaway database servers on loopback, for the scripts that source this file.
#
#   servers_begin                  makes a directory; it and the servers go when the script exits
#   server_install FLAVOUR         installs what is missing, and prints the programs' directory
#   server_start NAME FLAVOUR [OPTION...]   starts a new server on a free port, and waits for it
#   server_url NAME                prints its URL, with the password
#   server_version NAME            prints its version
#   server_port NAME, server_pid NAME
#   server_kill NAME               kill -9; the data stays
#   server_stop NAME               a clean shutdown; the data stays
#   server_restart NAME            starts it again on the same port and data
#   redis_cluster_start NAME FLAVOUR     three masters: NAME.1, NAME.2, NAME.3
#   redis_sentinel_start NAME FLAVOUR    NAME.master, NAME.replica and one sentinel, NAME.sentinel
#   pgbouncer_start NAME POSTGRES        transaction mode, in front of the server named POSTGRES
#
# A flavour is a conda-forge package and version (mysql-server-8.0, postgresql-18, redis-server-8,
# valkey-server-9) or one of Debian's: mariadb, postgresql, redis-server.
# `default_flavour mysql|postgres|redis` prints the best one that this machine can install.
# Stopping, killing or restarting a group's NAME acts on all its members.
# shellcheck shell=bash

SERVERS_LIBRARY=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/servers
SERVER_PASSWORD=idem-test-secret
SERVER_MAX_CONNECTIONS=500

for part in install process mysql postgres redis; do
    # shellcheck source=/dev/null
    source "$SERVERS_LIBRARY/$part.sh"
done

say() { echo "==> $*" >&2; }

die() {
    echo "error: $*" >&2
    exit 1
}

servers_begin() {
    SERVERS_DIR=$(mktemp -d "${TMPDIR:-/tmp}/idem.XXXXXX")
    chmod 711 "$SERVERS_DIR"
    trap servers_end EXIT
    trap 'exit 130' INT
    trap 'exit 143' TERM HUP
}

servers_end() {
    # A second signal must not leave a server behind.
    trap '' INT TERM HUP
    local dir
    for dir in "$SERVERS_DIR"/*/; do
        [[ -d $dir ]] && server_kill "$(basename "$dir")"
    done
    rm -rf "$SERVERS_DIR"
}

server_start() {
    local name=$1 flavour=$2 bin
    bin=$(server_install "$flavour") || exit 1
    case $flavour in
        mysql-server-*) mysql_start "$name" "$bin" "${@:3}" ;;
        mariadb) mariadb_start "$name" "$bin" "${@:3}" ;;
        postgresql*) postgres_start "$name" "$bin" "${@:3}" ;;
        *) redis_start "$name" "$bin" "${@:3}" ;;
    esac
}

server_url() { cat "$SERVERS_DIR/$1/url"; }
server_version() { cat "$SERVERS_DIR/$1/version"; }
server_port() { cat "$SERVERS_DIR/$1/port"; }
server_pid() { cat "$SERVERS_DIR/$1/pid"; }
