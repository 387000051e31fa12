FROM python:3.14-slim

ARG EXTRAS=""
COPY . /src
RUN pip install --no-cache-dir "/src${EXTRAS}" && rm -r /src \
    && useradd --create-home roamcast
USER roamcast
WORKDIR /home/roamcast
# Compile now, so that a new container is not slow to start.
ENV NUMBA_CACHE_DIR=/home/roamcast/.numba
RUN roamcast demo --users 2 --days 2 > /dev/null
# A new volume takes its owner from here.
RUN mkdir -m 700 secrets

ENTRYPOINT ["roamcast"]
CMD ["worker"]
