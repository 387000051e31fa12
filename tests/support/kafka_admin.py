"""What an operator does to a Kafka cluster, through librdkafka's client."""

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka import admin as kafka

from tests.support.servers import wait_until


def _results(futures):
    return [future.result(60) for future in futures.values()]


class Admin:
    """Methods that change something return once a broker shows the change."""

    def __init__(self, address):
        self._client = kafka.AdminClient({"bootstrap.servers": address, "log_level": 0})

    def partitions(self, topic):
        """Return each partition's leader, replicas and in-sync replicas; none without the topic."""
        found = self._client.list_topics(timeout=60).topics.get(topic)
        return [found.partitions[n] for n in sorted(found.partitions)] if found else []

    def brokers_up(self):
        return set(self._client.list_topics(timeout=60).brokers)

    def create(self, topic, partitions=1, **settings):
        settings = {name.replace("_", "."): str(value) for name, value in settings.items()}
        _results(self._client.create_topics([kafka.NewTopic(topic, partitions, config=settings)]))
        wait_until(lambda: self.partitions(topic), topic)

    def grow(self, topic, partitions):
        _results(self._client.create_partitions([kafka.NewPartitions(topic, partitions)]))
        wait_until(lambda: len(self.partitions(topic)) == partitions, "partitions")

    def delete(self, topic):
        _results(self._client.delete_topics([topic]))

    def settings(self, topic):
        (found,) = _results(self._client.describe_configs([kafka.ConfigResource("topic", topic)]))
        return {name: entry.value for name, entry in found.items()}

    def oldest_offset(self, topic, partition=0):
        asked = {TopicPartition(topic, partition): kafka.OffsetSpec.earliest()}
        return _results(self._client.list_offsets(asked))[0].offset

    def group_offsets(self, group):
        asked = [ConsumerGroupTopicPartitions(group)]
        (found,) = _results(self._client.list_consumer_group_offsets(asked))
        return {tp.partition: tp.offset for tp in found.topic_partitions}

    def delete_group(self, group):
        _results(self._client.delete_consumer_groups([group]))

    def add_scram_user(self, user, password, mechanism):
        kind = kafka.ScramCredentialInfo(kafka.ScramMechanism[mechanism.replace("-", "_")], 4096)
        change = kafka.UserScramCredentialUpsertion(user, kind, password.encode())
        _results(self._client.alter_user_scram_credentials([change]))
        described = self._client.describe_user_scram_credentials
        wait_until(lambda: user in described().result(60), "the user")

    def grant(self, user, rights):
        """Allow the user each right, given as in ("Read", "topic", NAME)."""
        literal, allow = kafka.ResourcePatternType.LITERAL, kafka.AclPermissionType.ALLOW
        bindings = [
            kafka.AclBinding(kind, name, literal, f"User:{user}", "*", right.upper(), allow)
            for right, kind, name in rights
        ]
        if bindings:
            _results(self._client.create_acls(bindings))
        theirs = kafka.AclBindingFilter("any", None, "any", f"User:{user}", None, "any", "any")
        wait_until(
            lambda: len(self._client.describe_acls(theirs).result(60)) >= len(bindings), "ACLs"
        )
