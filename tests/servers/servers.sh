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

# secure_kafka_settings BROKER CONTROLLER PORT PORT PORT prints the settings that add an authorizer and three listeners.
# The user app, whose password is app-secret, may do nothing until a test allows it. Everyone else may do anything.
secure_kafka_settings() {
    local listeners=PLAINTEXT://$1,SASL_PLAINTEXT://127.0.0.1:$3,SASL_SSL://127.0.0.1:$4,SSL://127.0.0.1:$5
    local plain='org.apache.kafka.common.security.plain.PlainLoginModule required user_app="app-secret";'
    local scram='org.apache.kafka.common.security.scram.ScramLoginModule required;' listener
    cat <<SETTINGS
listeners=$listeners,CONTROLLER://$2
advertised.listeners=$listeners
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:CN=localhost
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
ssl.keystore.type=PEM
ssl.keystore.location=$scratch/kafka.pem
ssl.truststore.type=PEM
ssl.truststore.location=$scratch/kafka.crt
listener.name.ssl.ssl.client.auth=required
SETTINGS
    for listener in listener.name.sasl_{plaintext,ssl}; do
        printf '%s\n' "$listener.plain.sasl.jaas.config=$plain" "$listener".scram-sha-{256,512}.sasl.jaas.config="$scram"
    done
}

# start_kafka --plain|--secure exports TIDEMILL_TEST_KAFKA: one KRaft node that is both controller and broker.
# With --secure it also exports the TIDEMILL_TEST_KAFKA_* that tests/run describes.
start_kafka() {
    need java:default-jre-headless
    local settings=$scratch/kafka.properties jars ports broker controller users=()
    jars=$(classpath tests/servers/kafka/pom.xml)
    read -ra ports < <(free_ports 5)
    broker=127.0.0.1:${ports[0]}
    controller=127.0.0.1:${ports[1]}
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
    if [[ $1 == --secure ]]; then
        need openssl:openssl
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=localhost \
            -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -keyout "$scratch/kafka.key" -out "$scratch/kafka.crt" \
            &>"$scratch/kafka.log" || fail_with_log kafka "could not get a certificate"
        cat "$scratch"/kafka.{key,crt} >"$scratch/kafka.pem"
        secure_kafka_settings "$broker" "$controller" "${ports[@]:2}" >>"$settings"
        users=(--add-scram=SCRAM-SHA-{256,512}'=[name=app,password=app-secret]')
        export TIDEMILL_TEST_KAFKA_SASL=127.0.0.1:${ports[2]} TIDEMILL_TEST_KAFKA_SASL_TLS=127.0.0.1:${ports[3]} \
            TIDEMILL_TEST_KAFKA_TLS=127.0.0.1:${ports[4]} TIDEMILL_TEST_KAFKA_CERT=$scratch/kafka.crt \
            TIDEMILL_TEST_KAFKA_KEY=$scratch/kafka.key
    fi
    # The quick compiler and the serial collector leave the cores to the tests.
    local java=(java -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData -Djava.io.tmpdir="$scratch"
        -Dlog4j2.level=INFO -cp "$jars")
    "${java[@]}" kafka.tools.StorageTool format --cluster-id TidemillTestCluster00A --config "$settings" "${users[@]}" \
        &>"$scratch/kafka.log" || fail_with_log kafka "could not format its storage (it needs Java 17 or later)"
    TIDEMILL_TEST_KAFKA_JAVA=$(printf '%s\n' "${java[@]}")
    export TIDEMILL_TEST_KAFKA_JAVA TIDEMILL_TEST_KAFKA_SETTINGS=$settings
    launch kafka KILL "${java[@]}" kafka.Kafka "$settings"
    await kafka grep -q 'Kafka Server started' "$scratch/kafka.log"
    export TIDEMILL_TEST_KAFKA=$broker
}

# mysql_template NAME SERVER makes $scratch/NAME, from which tests/servers/mysqld starts any number of servers.
mysql_template() {
    local home=$scratch/$1 options
    mkdir "$home"
    ln -s "$2" "$home/server"
    options=(--no-defaults --user="$(id -un)" --datadir="$home/data")
    if [[ $("$2" --version) == *MariaDB* ]]; then
        mariadb-install-db "${options[@]}" --skip-test-db --skip-name-resolve --innodb-log-file-size=8M
    else
        "$2" "${options[@]}" --initialize-insecure --innodb-redo-log-capacity=8M --innodb-doublewrite=OFF
    fi &>"$scratch/$1.log" || fail_with_log "$1" "could not create its files"
    # Each copy gets a UUID of its own.
    rm -f "$home/data/auto.cnf"
}

# prepare_mysql exports TIDEMILL_TEST_MYSQL, unless MySQL is not to be had. In CI that is a failure.
prepare_mysql() {
    local server
    server=$(find_mysql)
    if [[ -n $server ]]; then
        mysql_template mysql "$server"
        export TIDEMILL_TEST_MYSQL=$scratch/mysql
    elif [[ -n ${CI:-} ]]; then
        die "there is neither MySQL nor micromamba here: install one, or set TIDEMILL_TEST_MYSQLD"
    else
        echo "There is neither MySQL nor micromamba here, so only MariaDB is tested" >&2
    fi
}

# prepare_mariadb exports TIDEMILL_TEST_MARIADB.
prepare_mariadb() {
    local server
    server=$(find_mariadb)
    mysql_template mariadb "$server"
    export TIDEMILL_TEST_MARIADB=$scratch/mariadb
}

# beside_servers COMMAND... runs a command in the foreground, and ends it if this script is ended first.
beside_servers() {
    setpriv --pdeathsig TERM -- "$@"
}
