import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Sends records with Kafka's own producer and partitioner: java Produce.java HOST:PORT
 *
 * <p>Each line of standard input is a command, with tabs between its words: "open" and settings as
 * NAME=VALUE, "send" TOPIC KEY VALUE, "begin", "commit", "abort" or "close".
 */
public class Produce {
    public static void main(String[] arguments) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        KafkaProducer<String, String> producer = null;
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split("\t");
            switch (words[0]) {
                case "open" -> {
                    Map<String, Object> settings = new HashMap<>();
                    settings.put("bootstrap.servers", arguments[0]);
                    for (int i = 1; i < words.length; i++) {
                        settings.put(words[i].split("=")[0], words[i].split("=")[1]);
                    }
                    producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
                    if (settings.containsKey("transactional.id")) {
                        producer.initTransactions();
                    }
                }
                case "send" -> producer.send(new ProducerRecord<>(words[1], words[2], words[3]));
                case "begin" -> producer.beginTransaction();
                case "commit" -> producer.commitTransaction();
                case "abort" -> {
                    producer.flush(); // Otherwise the records would never reach the log.
                    producer.abortTransaction();
                }
                case "close" -> producer.close();
                default -> throw new IllegalArgumentException(line);
            }
        }
    }
}
