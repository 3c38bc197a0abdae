import io.debezium.engine.ChangeEvent;
import io.debezium.engine.Header;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Sends the engine's records to Kafka as Kafka Connect would, through a producer that is tuned for throughput. */
final class Forwarder {
    private final KafkaProducer<byte[], byte[]> producer;

    Forwarder(String brokers) {
        Map<String, Object> settings = Map.of(
                "compression.type", "lz4",
                "bootstrap.servers", brokers,
                "acks", "all",
                "enable.idempotence", true,
                "batch.size", 512 << 10,
                "linger.ms", 20,
                "buffer.memory", 128L << 20,
                "send.buffer.bytes", -1);
        producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    /** It does not wait for the broker, so that the engine and the producer work side by side. */
    void send(ChangeEvent<byte[], byte[]> event) {
        ProducerRecord<byte[], byte[]> record = new ProducerRecord<>(event.destination(), event.key(), event.value());
        for (Header<byte[]> header : event.<byte[]>headers()) {
            record.headers().add(header.getKey(), header.getValue());
        }
        producer.send(record, (metadata, error) -> {
            if (error != null) {
                System.err.println("the broker did not take a record: " + error);
                Runtime.getRuntime().halt(1);
            }
        });
    }

    /** Waits until the broker has acknowledged all that was sent. */
    void flush() {
        producer.flush();
    }
}
