import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.kafka.connect.data.ConnectSchema;
import org.apache.kafka.connect.data.SchemaAndValue;
import org.apache.kafka.connect.json.JsonConverter;

/**
 * {@code RoundTrip true|false FILE} reads each line with Kafka Connect's converter, with schemas or without, and prints
 * what the converter writes for it. A line that the converter refuses, or that breaks its own schema, fails it.
 */
public final class RoundTrip {
    private RoundTrip() {}

    public static void main(String[] args) throws IOException {
        try (JsonConverter converter = new JsonConverter()) {
            converter.configure(Map.of("schemas.enable", args[0]), false);
            for (String line : Files.readAllLines(Path.of(args[1]))) {
                SchemaAndValue read = converter.toConnectData("topic", line.getBytes(UTF_8));
                if (read.schema() != null) {
                    ConnectSchema.validateValue(read.schema(), read.value());
                }
                System.out.write(converter.fromConnectData("topic", read.schema(), read.value()));
                System.out.println();
            }
        }
    }
}
