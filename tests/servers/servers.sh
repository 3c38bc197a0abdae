# shellcheck shell=bash
# Starts throw-away servers on free loopback ports. Source it from the root of the repository.
# However the sourcing script ends, the servers stop; unless it is killed outright, their files go too.

source tests/servers/install.sh
need perl:perl setpriv:util-linux

scratch=$(mktemp -d -t tidemill.XXXXXX)
# PostgreSQL may run as another user, who must reach its own folder in here.
chmod 711 "$scratch"
declare -A stop_signals=()

stop_servers() {
    trap '' INT TERM HUP
    local pid
    # Only jobs that still run are signalled, since the id of one that has ended may be another process's by now.
    for pid in $(jobs -pr); do
        kill -s "${stop_signals[$pid]:-KILL}" "$pid" || true
    done 2>/dev/null
    wait 2>/dev/null
    rm -rf "$scratch"
}
trap stop_servers EXIT

# free_ports N prints N different ports that nothing is bound to.
free_ports() {
    perl -MIO::Socket::INET -e '
        my @sockets = map { IO::Socket::INET->new(LocalAddr => "127.0.0.1", Listen => 1) or die $! } 1 .. shift;
        print join(" ", map { $_->sockport } @sockets), "\n"' "$1"
}

# fail_with_log NAME PROBLEM
fail_with_log() {
    tail -n 40 "$scratch/$1.log" >&2
    die "$1 $2; the end of its log is above"
}

# launch NAME STOP_SIGNAL [SETPRIV_OPTION...] COMMAND... starts a server, whose process id is then $!.
# In a session of its own it misses a Ctrl-C that is meant for a client, and the kernel stops it if this script dies.
launch() {
    local name=$1 signal=$2
    shift 2
    setsid setpriv --pdeathsig "$signal" "$@" </dev/null &>>"$scratch/$name.log" &
    stop_signals[$!]=$signal
}

# await NAME CHECK... waits until the check passes for the server that was launched last.
await() {
    local name=$1 pid=$! deadline=$((SECONDS + 180))
    shift
    until "$@"; do
        kill -0 "$pid" 2>/dev/null || fail_with_log "$name" "ended while starting"
        ((SECONDS < deadline)) || fail_with_log "$name" "was not ready in time"
        sleep 0.1
    done
}

# start_postgres [SETTING=VALUE...] exports TIDEMILL_TEST_POSTGRES and TIDEMILL_TEST_PG_BIN.
start_postgres() {
    need_postgres
    local home=$scratch/postgres owner=() port password
    port=$(free_ports 1)
    password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' ')
    mkdir -m 700 "$home"
    echo "$password" >"$home/password"
    if ((EUID == 0)); then
        id postgres &>/dev/null ||
            die "PostgreSQL refuses to run as root and there is no user 'postgres': add one, or run this as an ordinary user"
        chown -R postgres: "$home"
        owner=(--reuid postgres --regid "$(id -g postgres)" --clear-groups)
    fi
    setpriv "${owner[@]}" env -C "$home" "$TIDEMILL_TEST_PG_BIN/initdb" --pgdata data --username postgres \
        --pwfile password --auth scram-sha-256 --encoding UTF8 --no-locale --no-sync &>"$scratch/postgres.log" ||
        fail_with_log postgres "could not create its files"
    printf '%s\n' "listen_addresses='127.0.0.1'" "port=$port" "unix_socket_directories=''" wal_level=logical fsync=off \
        max_replication_slots=100 max_wal_senders=100 "$@" >>"$home/data/postgresql.conf"
    launch postgres QUIT "${owner[@]}" env -C "$home" "$TIDEMILL_TEST_PG_BIN/postgres" -D data
    await postgres grep -qs '^ready' "$home/data/postmaster.pid"
    export TIDEMILL_TEST_POSTGRES=postgres://postgres:$password@127.0.0.1:$port/postgres
}

# Exports TIDEMILL_TEST_KAFKA: one KRaft node that is both controller and broker.
start_kafka() {
    need java:default-jre-headless
    local settings=$scratch/kafka.properties jars ports broker controller
    jars=$(classpath tests/servers/kafka/pom.xml)
    ports=$(free_ports 2)
    broker=127.0.0.1:${ports% *}
    controller=127.0.0.1:${ports#* }
    cat >"$settings" <<SETTINGS
node.id=1
process.roles=broker,controller
listeners=PLAINTEXT://$broker,CONTROLLER://$controller
advertised.listeners=PLAINTEXT://$broker
controller.listener.names=CONTROLLER
controller.quorum.voters=1@$controller
log.dirs=$scratch/kafka
auto.create.topics.enable=false
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
log.cleaner.dedupe.buffer.size=8388608
SETTINGS
    # The quick compiler and the serial collector leave the cores to the tests.
    local java=(java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData -Djava.io.tmpdir="$scratch"
        -Dlog4j2.level=INFO -cp "$jars")
    "${java[@]}" kafka.tools.StorageTool format --cluster-id TidemillTestCluster00A --config "$settings" \
        &>"$scratch/kafka.log" || fail_with_log kafka "could not format its storage (it needs Java 17 or later)"
    # For tests that start a broker of their own: the settings file, and the java command with a word on each line.
    TIDEMILL_TEST_KAFKA_JAVA=$(printf '%s\n' "${java[@]}")
    export TIDEMILL_TEST_KAFKA_JAVA TIDEMILL_TEST_KAFKA_SETTINGS=$settings
    launch kafka KILL "${java[@]}" kafka.Kafka "$settings"
    await kafka grep -q 'Kafka Server started' "$scratch/kafka.log"
    export TIDEMILL_TEST_KAFKA=$broker
}

# beside_servers COMMAND... runs a command in the foreground, and ends it if this script is ended first.
beside_servers() {
    setpriv --pdeathsig TERM -- "$@"
}
