# PostgreSQL with stock durability and SCRAM logins, and PgBouncer.
# shellcheck shell=bash

# Neither program runs as root. Sets the caller's `as_owner`, and gives its `dir` to that user.
drop_root() {
    as_owner=()
    ((EUID == 0)) || return 0
    as_owner=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
    chown -R nobody "$dir"
}

postgres_start() {
    local name=$1 bin=$2 dir port as_owner
    new_server "$name"
    echo "$SERVER_PASSWORD" >"$dir/password"
    drop_root
    (
        cd "$dir" &&
            "${as_owner[@]}" "$bin/initdb" -D data -U idem --pwfile=password -A scram-sha-256 \
                -E UTF8 --locale=C.UTF-8 --no-sync &&
            "${as_owner[@]}" "$bin/postgres" --single -D data postgres <<<'CREATE DATABASE idem'
    ) >"$dir/log" 2>&1 || fail_with_log "$name" "could not be initialised"
    save_command "$dir/command" "${as_owner[@]}" "$bin/postgres" -D "$dir/data" -p "$port" \
        -h 127.0.0.1 -k '' -N "$SERVER_MAX_CONNECTIONS" "${@:3}"
    save_command "$dir/ready" "$bin/pg_isready" -h 127.0.0.1 -p "$port" -U idem
    # TERM would wait for every client to leave.
    echo INT >"$dir/stop-signal"
    echo "postgres://idem:$SERVER_PASSWORD@127.0.0.1:$port/idem" >"$dir/url"
    "$bin/postgres" --version | awk '{ print "PostgreSQL", $3 }' >"$dir/version"
    server_restart "$name"
}

pgbouncer_start() {
    local name=$1 postgres=$2 program version dir port as_owner
    program=${IDEM_PGBOUNCER:-$(server_install pgbouncer)/pgbouncer} || exit 1
    version=$("$program" --version | awk 'NR == 1 { print $2 }')
    new_server "$name"
    echo "\"idem\" \"$SERVER_PASSWORD\"" >"$dir/users"
    cat >"$dir/pgbouncer.ini" <<INI
[databases]
* = host=127.0.0.1 port=$(server_port "$postgres")

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $port
unix_socket_dir =
auth_type = scram-sha-256
auth_file = $dir/users
auth_user = idem
pool_mode = transaction
max_client_conn = 2000
default_pool_size = 200
ignore_startup_parameters = extra_float_digits
max_prepared_statements = 500
; By default it gives no answer for 15 s after a failed login, such as to a missing database.
server_login_retry = 0
INI
    drop_root
    save_command "$dir/command" "${as_owner[@]}" "$program" "$dir/pgbouncer.ini"
    echo QUIT >"$dir/stop-signal"
    echo "postgres://idem:$SERVER_PASSWORD@127.0.0.1:$port/idem" >"$dir/url"
    echo "PgBouncer $version before $(server_version "$postgres")" >"$dir/version"
    server_restart "$name"
}
