# shellcheck shell=bash
# Finds programs and jars, and installs those that are missing. Source it from the root of the repository.
# Standard output is left to the caller.

die() {
    echo "error: $*" >&2
    exit 1
}

# apt_install PACKAGE...
apt_install() {
    local as_root=()
    command -v apt-get >/dev/null || die "there is no apt-get here: install the equivalent of Debian's $*, then run this again"
    if ((EUID != 0)); then
        as_root=(sudo)
        sudo true || die "cannot become root: have 'apt-get install $*' run as root, then run this again"
    fi
    echo "Installing $*" >&2
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=300)
    # One unreachable repository fails the update, though the packages may well come from another.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install --no-install-recommends "$@" >&2 || die "could not install $*: see apt's message above"
}

# need COMMAND:PACKAGE... installs the Debian package of each command that is not on the PATH.
need() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

# What cargo needs to build the vendored OpenSSL and librdkafka.
need_build_tools() {
    command -v cargo >/dev/null || die "cargo is not on the PATH: install Rust with rustup"
    need cc:gcc c++:g++ make:make
    # Debian's base system has a perl, but without the modules that OpenSSL's build uses.
    perl -MFindBin -MIPC::Cmd -e 1 2>/dev/null || apt_install perl
}

# Prints the folder with the programs of the newest PostgreSQL server that Debian's packages installed, if any.
debian_postgres() {
    compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort -V | tail -n 1 | sed 's|/initdb$||' || true
}

# Exports TIDEMILL_TEST_PG_BIN, unless the user has chosen a build with it already.
need_postgres() {
    if [[ -z ${TIDEMILL_TEST_PG_BIN:-} ]]; then
        [[ -n $(debian_postgres) ]] || apt_install postgresql
        TIDEMILL_TEST_PG_BIN=$(debian_postgres)
    fi
    [[ -x $TIDEMILL_TEST_PG_BIN/initdb ]] ||
        die "there is no initdb in '$TIDEMILL_TEST_PG_BIN': set TIDEMILL_TEST_PG_BIN to the bin folder of a PostgreSQL server, or unset it"
    TIDEMILL_TEST_PG_BIN=$(realpath "$TIDEMILL_TEST_PG_BIN")
    export TIDEMILL_TEST_PG_BIN
}

# classpath POM prints the class path of a pom's dependencies, which Maven fetches on first use.
classpath() {
    local pom=$1 list files
    list=$PWD/target/classpaths/$(cksum <"$pom" | tr ' ' -)
    # The list outlives the jars when Maven's repository is emptied.
    if ! { [[ -s $list ]] && IFS=: read -ra files <<<"$(<"$list")" && ls "${files[@]}" &>/dev/null; }; then
        need mvn:maven
        echo "Fetching the jars that $pom names" >&2
        mvn --batch-mode --quiet --file "$pom" -Dmdep.outputFile="$list.$$" \
            org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath >&2 ||
            die "could not fetch the jars that $pom names: see Maven's message above"
        mv "$list.$$" "$list"
    fi
    cat "$list"
}

# Prints the path of MySQL's own server, which conda-forge has and Debian has not. Prints nothing if it is not to be had.
find_mysql() {
    local prefix=$PWD/target/mysql-8.4
    if [[ -n ${TIDEMILL_TEST_MYSQLD:-} ]]; then
        echo "$TIDEMILL_TEST_MYSQLD"
    elif [[ -x $prefix/bin/mysqld ]]; then
        echo "$prefix/bin/mysqld"
    elif command -v mysqld >/dev/null && [[ $(mysqld --version) != *MariaDB* ]]; then
        command -v mysqld
    elif command -v micromamba >/dev/null; then
        echo "Installing MySQL 8.4 from conda-forge" >&2
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge mysql-server=8.4 >&2 ||
            die "could not install mysql-server: see micromamba's message above"
        echo "$prefix/bin/mysqld"
    fi
}

# Prints the path of MariaDB's server. The core packages start no service.
find_mariadb() {
    local PATH=$PATH:/usr/sbin
    need mariadbd:mariadb-server-core my_print_defaults:mariadb-client-core
    command -v mariadbd
}
