# The image for conf/kubernetes.properties. From the repository's root:
#   docker build -f conf/Dockerfile --build-arg SPARK=4.1.1 -t REGISTRY/spark-cf:latest .
# SPARK is the version of your spark-submit. Spark's own image has too old a Python, and no S3A.
ARG SPARK=4.1.1
FROM apache/spark:${SPARK} AS spark

FROM python:3.14-slim-bookworm
RUN apt-get update \
 && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --system --uid 185 --gid 0 spark
COPY --from=spark --chown=185:0 /opt/spark /opt/spark
COPY --from=spark /opt/entrypoint.sh /opt/decom.sh /opt/
ENV SPARK_HOME=/opt/spark

# hadoop-aws must have the version of Spark's own Hadoop. spark-submit fetches it with what it needs.
RUN HADOOP=$(basename /opt/spark/jars/hadoop-client-api-*.jar .jar | sed 's/^hadoop-client-api-//') \
 && touch /tmp/nothing.py \
 && /opt/spark/bin/spark-submit --conf spark.jars.ivy=/tmp/ivy \
      --packages "org.apache.hadoop:hadoop-aws:$HADOOP" /tmp/nothing.py \
 && cp /tmp/ivy/jars/*.jar /opt/spark/jars/ \
 && rm -rf /tmp/ivy /tmp/nothing.py

# Spark brings its own PySpark.
COPY pyproject.toml README.md LICENSE /tmp/source/
COPY spark_cf /tmp/source/spark_cf
COPY jobs /tmp/source/jobs
COPY conf /tmp/source/conf
RUN pip install --no-cache-dir /tmp/source && pip uninstall -y pyspark py4j && rm -rf /tmp/source

WORKDIR /opt/spark/work-dir
USER 185
ENTRYPOINT ["/opt/entrypoint.sh"]
