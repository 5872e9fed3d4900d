# Redis and Valkey with an append-only file: one node, a cluster, or a pair behind a sentinel.
# shellcheck shell=bash

# redis_start NAME BIN [SETTING...]
redis_start() {
    local name=$1 bin=$2 dir port
    new_server "$name"
    save_command "$dir/command" "$bin/redis-server" --bind 127.0.0.1 --port "$port" --dir "$dir" \
        --requirepass "$SERVER_PASSWORD" --masterauth "$SERVER_PASSWORD" \
        --appendonly yes --save '' --repl-diskless-sync-delay 0 "${@:3}"
    save_command "$dir/ready" env REDISCLI_AUTH="$SERVER_PASSWORD" \
        bash -c "$(printf %q "$bin/redis-cli") -p $port info persistence | grep -q ^loading:0"
    echo "redis://:$SERVER_PASSWORD@127.0.0.1:$port" >"$dir/url"
    "$bin/redis-server" --version | sed -E 's/ server v=([^ ]+).*/ \1/' >"$dir/version"
    server_restart "$name"
}

# redis_says BIN NAME PATTERN COMMAND...
redis_says() {
    local reply
    reply=$(REDISCLI_AUTH=$SERVER_PASSWORD "$1/redis-cli" -p "$(server_port "$2")" "${@:4}")
    [[ $reply == *$3* ]]
}

redis_cluster_start() {
    local name=$1 bin node addresses=()
    bin=$(server_install "$2") || exit 1
    for node in "$name".{1,2,3}; do
        redis_start "$node" "$bin" --cluster-enabled yes --cluster-port "$(free_port)"
        addresses+=("127.0.0.1:$(server_port "$node")")
    done
    mkdir "$SERVERS_DIR/$name"
    REDISCLI_AUTH=$SERVER_PASSWORD "$bin/redis-cli" --cluster create "${addresses[@]}" \
        --cluster-yes >"$SERVERS_DIR/$name/log" 2>&1 || fail_with_log "$name" "formed no cluster"
    for node in "$name".{1,2,3}; do
        wait_until "$node" redis_says "$bin" "$node" cluster_state:ok cluster info
    done
    (IFS=, && echo "redis+cluster://:$SERVER_PASSWORD@${addresses[*]}") >"$SERVERS_DIR/$name/url"
    echo "$(server_version "$name.1") Cluster" >"$SERVERS_DIR/$name/version"
}

redis_sentinel_start() {
    local name=$1 bin master dir port
    bin=$(server_install "$2") || exit 1
    redis_start "$name.master" "$bin"
    master=$(server_port "$name.master")
    redis_start "$name.replica" "$bin" --replicaof 127.0.0.1 "$master"
    wait_until "$name.replica" redis_says "$bin" "$name.master" state=online info replication
    new_server "$name.sentinel"
    cat >"$dir/sentinel.conf" <<CONF
bind 127.0.0.1
port $port
sentinel monitor idem 127.0.0.1 $master 1
sentinel auth-pass idem $SERVER_PASSWORD
sentinel down-after-milliseconds idem ${SENTINEL_DOWN_AFTER_MS:-30000}
CONF
    save_command "$dir/command" "$bin/redis-server" "$dir/sentinel.conf" --sentinel
    server_restart "$name.sentinel"
    mkdir "$SERVERS_DIR/$name"
    echo "redis+sentinel://:$SERVER_PASSWORD@127.0.0.1:$port/idem" >"$SERVERS_DIR/$name/url"
    echo "$(server_version "$name.master") Sentinel" >"$SERVERS_DIR/$name/version"
}
