import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('tenants', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Host',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('name', models.CharField(max_length=200, unique=True)),
                ('devices', models.JSONField(default=list)),
                ('heartbeat_at', models.DateTimeField()),
                ('always_paid', models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name='Pool',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('slug', models.SlugField(max_length=63, unique=True)),
                ('target', models.CharField(default='managed', max_length=20)),
                ('model', models.JSONField()),
                ('knobs', models.JSONField(default=dict)),
                ('revision', models.PositiveIntegerField(default=1)),
                ('twin_replicas', models.PositiveIntegerField(blank=True, null=True)),
                ('twin_replicas_at', models.DateTimeField(blank=True, null=True)),
                ('created_at', models.DateTimeField(default=django.utils.timezone.now)),
                ('archived_at', models.DateTimeField(blank=True, null=True)),
                ('opened_for', models.ForeignKey(blank=True, null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='workers.pool')),
                ('tenants', models.ManyToManyField(related_name='pools', to='tenants.tenant')),
            ],
            options={
                'ordering': ['slug'],
            },
        ),
        migrations.CreateModel(
            name='PoolStatus',
            fields=[
                ('pool', models.OneToOneField(on_delete=django.db.models.deletion.CASCADE, primary_key=True, related_name='status', serialize=False, to='workers.pool')),
                ('reported_at', models.DateTimeField()),
                ('live_revision', models.PositiveIntegerField()),
                ('settled_at', models.DateTimeField(blank=True, null=True)),
                ('wanted_replicas', models.PositiveIntegerField()),
                ('ready_replicas', models.PositiveIntegerField()),
                ('queue_depth', models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name='Price',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('device_type', models.CharField(blank=True, max_length=100)),
                ('usd_per_device_hour', models.DecimalField(decimal_places=6, max_digits=14)),
                ('starts_at', models.DateTimeField()),
                ('is_example', models.BooleanField(default=False)),
                ('pool', models.ForeignKey(blank=True, null=True, on_delete=django.db.models.deletion.PROTECT, related_name='prices', to='workers.pool')),
            ],
            options={
                'ordering': ['starts_at', 'id'],
            },
        ),
        migrations.CreateModel(
            name='Replica',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('model_version', models.CharField(max_length=12)),
                ('device', models.CharField(max_length=50)),
                ('state', models.CharField(choices=[('loading', 'Loading'), ('profiling', 'Profiling'), ('ready', 'Ready'), ('draining', 'Draining'), ('stopped', 'Stopped'), ('failed', 'Failed')], default='loading', max_length=10)),
                ('detail', models.TextField(blank=True)),
                ('pid', models.PositiveIntegerField(null=True)),
                ('started_at', models.DateTimeField()),
                ('ready_at', models.DateTimeField(null=True)),
                ('ended_at', models.DateTimeField(null=True)),
                ('host', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='replicas', to='workers.host')),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='replicas', to='workers.pool')),
            ],
        ),
        migrations.CreateModel(
            name='Hold',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('device', models.CharField(max_length=250)),
                ('device_type', models.CharField(max_length=100)),
                ('start', models.DateTimeField()),
                ('end', models.DateTimeField(db_index=True)),
                ('host', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='workers.host')),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='holds', to='workers.pool')),
                ('replica', models.OneToOneField(null=True, on_delete=django.db.models.deletion.SET_NULL, related_name='hold', to='workers.replica')),
            ],
        ),
        migrations.CreateModel(
            name='StoredProfile',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('model_version', models.CharField(max_length=12)),
                ('device_type', models.CharField(max_length=100)),
                ('origin', models.CharField(choices=[('measured', 'Measured'), ('learned', 'Learned'), ('imported', 'Imported')], max_length=10)),
                ('points', models.JSONField()),
                ('made_at', models.DateTimeField()),
                ('is_stale', models.BooleanField(default=False)),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='profiles', to='workers.pool')),
            ],
        ),
        migrations.CreateModel(
            name='TenantWindow',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('start', models.DateTimeField()),
                ('span_s', models.PositiveIntegerField(default=10)),
                ('source', models.CharField(max_length=32)),
                ('estimated', models.BooleanField(default=False)),
                ('partial', models.BooleanField(default=False)),
                ('answered', models.PositiveBigIntegerField(default=0)),
                ('on_time', models.PositiveBigIntegerField(default=0)),
                ('failed', models.PositiveBigIntegerField(default=0)),
                ('shed', models.PositiveBigIntegerField(default=0)),
                ('queue_full', models.PositiveBigIntegerField(default=0)),
                ('refused', models.PositiveBigIntegerField(default=0)),
                ('bulk_rows', models.PositiveBigIntegerField(default=0)),
                ('device_us', models.PositiveBigIntegerField(default=0)),
                ('retry_us', models.PositiveBigIntegerField(default=0)),
                ('latency_ms', models.JSONField(default=dict)),
                ('gaps_ms', models.JSONField(default=dict)),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to='workers.pool')),
                ('tenant', models.ForeignKey(null=True, on_delete=django.db.models.deletion.PROTECT, related_name='+', to='tenants.tenant')),
            ],
        ),
        migrations.CreateModel(
            name='ArrivalChunk',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('start', models.DateTimeField()),
                ('end', models.DateTimeField()),
                ('source', models.CharField(max_length=32)),
                ('count', models.PositiveIntegerField()),
                ('packed', models.BinaryField()),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='+', to='workers.pool')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('pool', 'start', 'source'), name='one_arrival_chunk')],
            },
        ),
        migrations.CreateModel(
            name='PoolWindow',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('start', models.DateTimeField()),
                ('span_s', models.PositiveIntegerField(default=10)),
                ('source', models.CharField(max_length=32)),
                ('estimated', models.BooleanField(default=False)),
                ('partial', models.BooleanField(default=False)),
                ('batches', models.PositiveBigIntegerField(default=0)),
                ('batched_requests', models.PositiveBigIntegerField(default=0)),
                ('batch_slots', models.PositiveBigIntegerField(default=0)),
                ('input_size', models.PositiveBigIntegerField(default=0)),
                ('padded_size', models.PositiveBigIntegerField(default=0)),
                ('busy_us', models.PositiveBigIntegerField(default=0)),
                ('predicted_busy_us', models.PositiveBigIntegerField(default=0)),
                ('ready_us', models.PositiveBigIntegerField(default=0)),
                ('replicas', models.PositiveIntegerField(default=0)),
                ('queue_depth_mean', models.FloatField(default=0)),
                ('queue_depth_max', models.PositiveIntegerField(default=0)),
                ('formation_ms', models.JSONField(default=dict)),
                ('memory_peak_mib', models.FloatField(null=True)),
                ('memory_total_mib', models.FloatField(null=True)),
                ('out_of_memory', models.PositiveIntegerField(default=0)),
                ('pool', models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, related_name='+', to='workers.pool')),
            ],
            options={
                'constraints': [models.UniqueConstraint(fields=('pool', 'start', 'span_s', 'source'), name='one_pool_window')],
            },
        ),
        migrations.AddIndex(
            model_name='replica',
            index=models.Index(fields=['pool', 'ended_at'], name='workers_rep_pool_id_f0c94f_idx'),
        ),
        migrations.AddConstraint(
            model_name='storedprofile',
            constraint=models.UniqueConstraint(fields=('pool', 'model_version', 'device_type'), name='one_profile'),
        ),
        migrations.AddIndex(
            model_name='tenantwindow',
            index=models.Index(fields=['tenant', 'start'], name='workers_ten_tenant__230de4_idx'),
        ),
        migrations.AddConstraint(
            model_name='tenantwindow',
            constraint=models.UniqueConstraint(fields=('pool', 'start', 'span_s', 'tenant', 'source'), name='one_tenant_window'),
        ),
    ]
