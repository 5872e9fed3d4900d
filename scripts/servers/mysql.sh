# MySQL and MariaDB, with stock durability and the server's default password plugin.
# shellcheck shell=bash

mysql_start() {
    local name=$1 bin=$2 dir port
    new_server "$name"
    "$bin/mysqld" --no-defaults --initialize-insecure --user="$(id -un)" --datadir="$dir/data" \
        >"$dir/log" 2>&1 || fail_with_log "$name" "could not be initialised"
    mysql_launch "$bin/mysqld" --mysqlx=OFF "${@:3}"
}

mariadb_start() {
    local name=$1 bin=$2 dir port
    new_server "$name"
    mariadb-install-db --no-defaults --skip-test-db --user="$(id -un)" --datadir="$dir/data" \
        >"$dir/log" 2>&1 || fail_with_log "$name" "could not be initialised"
    mysql_launch "$bin/mariadbd" --character-set-server=utf8mb4 "${@:3}"
}

# Uses the caller's `name`, `dir` and `port`.
mysql_launch() {
    # It runs at every start. With names unresolved, TCP clients never match the root account.
    cat >"$dir/init.sql" <<SQL
CREATE DATABASE IF NOT EXISTS idem;
CREATE USER IF NOT EXISTS 'idem'@'%' IDENTIFIED BY '$SERVER_PASSWORD';
GRANT ALL ON *.* TO 'idem'@'%' WITH GRANT OPTION;
DROP USER IF EXISTS 'root'@'127.0.0.1';
SQL
    save_command "$dir/command" "$1" --no-defaults "${@:2}" --user="$(id -un)" \
        --datadir="$dir/data" --socket="$dir/socket" --pid-file="$dir/mysqld.pid" \
        --bind-address=127.0.0.1 --port="$port" --skip-name-resolve \
        --max-connections="$SERVER_MAX_CONNECTIONS" --init-file="$dir/init.sql"
    # The port opens before the server accepts logins; its greeting comes after.
    save_command "$dir/ready" timeout 5 bash -c "head -c 1 </dev/tcp/127.0.0.1/$port | wc -c | grep -q 1"
    echo "mysql://idem:$SERVER_PASSWORD@127.0.0.1:$port/idem" >"$dir/url"
    "$1" --no-defaults --version |
        sed -E 's/.*Ver ([0-9.]+)-MariaDB.*/MariaDB \1/; s/.*Ver ([^ ]+).*/MySQL \1/' >"$dir/version"
    server_restart "$name"
}
