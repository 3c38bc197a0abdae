import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.JsonByteArray;
import io.debezium.engine.format.KeyValueHeaderChangeEventFormat;
import java.io.IOException;
import java.io.Reader;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.List;
import java.util.Properties;

/**
 * The Debezium embedded engine as a peer: {@code Consumer backlog|latency|mark ROWS PROPERTIES_FILE [BROKERS]}.
 * It takes that many rows as JSON, and drops them or sends them to Kafka. What it prints is described in consumer.rs.
 * With {@code mark} it only saves its place in MySQL's log, from which a later run with the same file goes on.
 */
public final class Consumer implements DebeziumEngine.ChangeConsumer<ChangeEvent<byte[], byte[]>> {
    /** How far the process had come at the end of a batch. */
    private record Mark(long rows, long nanos, long cpuNanos) {
        static Mark at(long rows) {
            long cpuNanos = ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
            return new Mark(rows, System.nanoTime(), cpuNanos);
        }
    }

    private final boolean latency;
    private final long expected;
    /** Null if records are dropped. */
    private final Forwarder forwarder;
    private final StringBuilder delays = new StringBuilder();
    private Mark half = Mark.at(0);
    private long rows;

    private Consumer(boolean latency, long expected, Forwarder forwarder) {
        this.latency = latency;
        this.expected = expected;
        this.forwarder = forwarder;
    }

    public static void main(String[] args) throws IOException {
        Forwarder forwarder = args.length > 3 ? new Forwarder(args[3]) : null;
        Properties settings = settings(Path.of(args[2]), forwarder != null);
        DebeziumEngine.ChangeConsumer<ChangeEvent<byte[], byte[]>> consumer =
                new Consumer(args[0].equals("latency"), Long.parseLong(args[1]), forwarder);
        if (args[0].equals("mark")) {
            settings.put("heartbeat.interval.ms", "10");
            settings.put("offset.flush.interval.ms", "0");
            consumer = Consumer::mark;
        }
        Class<JsonByteArray> json = JsonByteArray.class;
        DebeziumEngine.create(KeyValueHeaderChangeEventFormat.of(json, json, json))
                .using(settings)
                .using((success, message, error) -> {
                    System.err.println("the engine stopped early: " + message);
                    Runtime.getRuntime().halt(1);
                })
                .notifying(consumer)
                .build()
                .run();
    }

    /** The first record is the heartbeat that follows the reading of the tables' definitions. */
    private static void mark(
            List<ChangeEvent<byte[], byte[]>> batch,
            DebeziumEngine.RecordCommitter<ChangeEvent<byte[], byte[]>> committer)
            throws InterruptedException {
        if (!batch.isEmpty()) {
            committer.markProcessed(batch.get(batch.size() - 1));
            committer.markBatchFinished();
            Runtime.getRuntime().halt(0);
        }
    }

    /** The file names the topic prefix, the database as a {@code uri}, and for PostgreSQL the slot and publication. */
    private static Properties settings(Path path, boolean toKafka) throws IOException {
        Properties settings = new Properties();
        try (Reader file = Files.newBufferedReader(path)) {
            settings.load(file);
        }
        URI uri = URI.create((String) settings.remove("uri"));
        String[] login = uri.getUserInfo().split(":", 2);
        settings.put("name", "peer");
        settings.put("database.hostname", uri.getHost());
        settings.put("database.port", Integer.toString(uri.getPort()));
        settings.put("database.user", login[0]);
        settings.put("database.password", login[1]);
        if (uri.getScheme().equals("mysql")) {
            settings.put("connector.class", "io.debezium.connector.mysql.MySqlConnector");
            // Above any port, which is what the servers have as their ids.
            settings.put("database.server.id", "100000");
            settings.put("database.ssl.mode", "disabled");
            settings.put("driver.allowPublicKeyRetrieval", "true");
            settings.put("snapshot.locking.mode", "none");
            settings.put("include.schema.changes", "false");
            settings.put("schema.history.internal", "io.debezium.storage.file.history.FileSchemaHistory");
            settings.put("schema.history.internal.file.filename", path + ".history");
        } else {
            settings.put("connector.class", "io.debezium.connector.postgresql.PostgresConnector");
            settings.put("database.dbname", uri.getPath().substring(1));
            settings.put("plugin.name", "pgoutput");
        }
        settings.putIfAbsent("snapshot.mode", "no_data");
        // Four headers on every record, which Tidemill does not send to a broker.
        settings.put("extended.headers.enabled", Boolean.toString(!toKafka));
        settings.put("offset.storage", "org.apache.kafka.connect.storage.FileOffsetBackingStore");
        settings.put("offset.storage.file.filename", path + ".offsets");
        return settings;
    }

    @Override
    public void handleBatch(
            List<ChangeEvent<byte[], byte[]>> batch,
            DebeziumEngine.RecordCommitter<ChangeEvent<byte[], byte[]>> committer)
            throws InterruptedException {
        Instant arrived = Instant.now();
        for (ChangeEvent<byte[], byte[]> event : batch) {
            // The tombstone that follows each delete is no row.
            if (event.value() != null) {
                rows++;
                if (latency) {
                    noteDelay(new String(event.value(), StandardCharsets.ISO_8859_1), arrived);
                }
            }
            if (forwarder != null) {
                forwarder.send(event);
            }
            committer.markProcessed(event);
        }
        committer.markBatchFinished();
        if (rows >= expected) {
            finish();
        } else if (!latency && rows <= expected / 2) {
            half = Mark.at(rows);
        }
    }

    private void noteDelay(String json, Instant arrived) {
        if (rows == 1) {
            System.out.println("ready");
        }
        // A search, since parsing the record would add to the engine's load.
        String key = "\"ts_us\":";
        int start = json.indexOf(key, json.indexOf("\"source\":")) + key.length();
        long micros = Long.parseLong(json, start, json.indexOf(',', start), 10);
        Instant committed = Instant.EPOCH.plus(micros, ChronoUnit.MICROS);
        delays.append(ChronoUnit.MICROS.between(committed, arrived)).append('\n');
    }

    private void finish() {
        if (forwarder != null) {
            forwarder.flush();
        }
        Mark end = Mark.at(rows);
        if (latency) {
            System.out.print(delays);
        } else {
            System.out.println((end.rows - half.rows) + " " + (end.nanos - half.nanos) + " " + (end.cpuNanos - half.cpuNanos));
        }
        System.out.flush();
        System.err.println(rows + " changes delivered");
        // An orderly stop would only add its waits to the engine's time.
        Runtime.getRuntime().halt(0);
    }
}
