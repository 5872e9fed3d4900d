# Installs servers from conda-forge where micromamba exists, and from Debian otherwise.
# shellcheck shell=bash

has_micromamba() { command -v micromamba >/dev/null; }

default_flavour() {
    case $1 in
        mysql) has_micromamba && echo mysql-server-8.0 || echo mariadb ;;
        postgres) has_micromamba && echo postgresql-18 || echo postgresql ;;
        redis) has_micromamba && echo redis-server-8 || echo redis-server ;;
    esac
}

apt_install() {
    local package missing=() as_root=()
    command -v apt-get >/dev/null || die "apt-get is missing; install these yourself: $*"
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    say "installing with apt-get: ${missing[*]}"
    # One unreachable source fails the update, yet the packages may come from another.
    "${as_root[@]}" apt-get update -qq >&2 || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2 ||
        die "could not install ${missing[*]}"
}

# Blocking Diesel links these.
install_client_libraries() {
    pkg-config --exists libpq mysqlclient 2>/dev/null ||
        apt_install libmariadb-dev libmariadb-dev-compat libpq-dev pkg-config
}

cache_for() {
    # PostgreSQL and PgBouncer refuse to run as root, and no other user can read root's home.
    if [[ $EUID == 0 && $1 =~ ^(postgresql|pgbouncer) ]]; then
        echo /var/cache/idem
    else
        echo "${XDG_CACHE_HOME:-$HOME/.cache}/idem"
    fi
}

conda_install() {
    local flavour=$1 cache
    cache=$(cache_for "$flavour")
    if ! compgen -G "$cache/$flavour/conda-meta/$flavour*.json" >/dev/null; then
        has_micromamba || die "$flavour comes from conda-forge; install micromamba"
        say "installing with micromamba: $flavour, into $cache"
        micromamba create -q -y -p "$cache/$flavour" --override-channels -c conda-forge \
            "${flavour%-*}=${flavour##*-}" >&2 || die "could not install $flavour"
    fi
    echo "$cache/$flavour/bin"
}

# The drivers need prepared statements, which PgBouncer carries across transactions from 1.21.
# Debian 12 has 1.18, so there it is built from Debian 13's signed source package.
pgbouncer_install() {
    local version bin work
    version=$(apt-cache policy pgbouncer | awk '$1 == "Candidate:" { print $2 }')
    if [[ $version == [0-9]* ]] && dpkg --compare-versions "$version" ge 1.21; then
        apt_install pgbouncer && echo /usr/sbin
        return
    fi
    bin=$(cache_for pgbouncer)/pgbouncer/bin
    if [[ ! -x $bin/pgbouncer ]]; then
        apt_install debian-archive-keyring gcc libevent-dev libssl-dev make pkg-config
        say "building PgBouncer from Debian 13's source package, into $bin"
        work=$(mktemp -d)
        if ! (cd "$work" && pgbouncer_build && install -D pgbouncer "$bin/pgbouncer") >"$work/log" 2>&1
        then
            tail -n 30 "$work/log" >&2
            die "could not build PgBouncer; set IDEM_PGBOUNCER to the path of 1.21 or later"
        fi
        rm -rf "$work"
    fi
    echo "$bin"
}

# APT gets its own lists here, so that the system's sources stay as they are.
pgbouncer_build() {
    local mirror keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    local apt=(apt-get -o "Dir::Etc::sourcelist=$PWD/sources.list" -o Dir::Etc::sourceparts=-
        -o "Dir::State::lists=$PWD/lists" -o "Dir::Cache=$PWD/cache")
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    echo "deb-src [signed-by=$keyring] $mirror trixie main" >sources.list
    mkdir -p lists/partial cache source && "${apt[@]}" update &&
        "${apt[@]}" source --download-only pgbouncer &&
        tar -xf pgbouncer_*.orig.tar.gz -C source --strip-components=1 && cd source &&
        ./configure --without-cares && make -j 2 pgbouncer
}

server_install() {
    case $1 in
        mysql-server-* | postgresql-* | redis-server-* | valkey-server-*) conda_install "$1" ;;
        mariadb) apt_install mariadb-server-core mariadb-client-core && echo /usr/sbin ;;
        redis-server) apt_install redis-server && echo /usr/bin ;;
        pgbouncer) pgbouncer_install ;;
        postgresql)
            apt_install postgresql
            printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1
            ;;
        *) die "unknown server flavour: $1" ;;
    esac
}
